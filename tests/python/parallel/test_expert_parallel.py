import datetime

import pytest
import ragtile
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from layers import FP8_ACTIVATIONS, TOKEN_TENSORS, quantized, random_layer, with_gradients
from operands import assert_rows_close
from ranks import on_ranks
from reference import raw
from torch.distributed import checkpoint

WEIGHTS = ("gate_up", "down", "gate_up_bias", "down_bias")
EXPERTS = 8


def join(backend, rank, ranks, folder):
    store = dist.FileStore(str(folder / "store"), ranks)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)


def parallel(layer, **options):
    return ragtile.nn.ExpertParallel(**{name: layer[name] for name in WEIGHTS}, clamp=5, **options)


def assert_matches_one_process(layer, tokens, experts):
    inputs = {name: layer[name][tokens] for name in TOKEN_TENSORS}
    expected = with_gradients(ragtile.moe, layer, layer["hidden"], clamp=5)
    assert raw(parallel(quantized(layer)).half()(**inputs)) == raw(
        ragtile.moe(**quantized(layer) | {n: layer[n].half() for n in WEIGHTS[2:]}, clamp=5)[tokens]
    )
    for format in ("mxfp4", "per_channel", "per_tensor"):
        weights = quantized(layer, format)
        whole = ragtile.moe(**weights, clamp=5, **FP8_ACTIVATIONS)
        assert raw(parallel(weights, **FP8_ACTIVATIONS)(**inputs)) == raw(whole[tokens]), format

    module = parallel({name: layer[name][experts] for name in WEIGHTS}, sharded=True)
    module.cache_weights()
    leaves = {name: inputs[name].clone().requires_grad_() for name in ("hidden", "topk_weights")}
    result = module(**inputs | leaves)
    assert raw(result.detach()) == raw(expected["result"][tokens])
    result.backward(inputs["hidden"])
    for name, leaf in leaves.items():
        assert raw(leaf.grad) == raw(expected[name][tokens])
    for name, parameter in module.experts.named_parameters():
        total = parameter.grad.to_local() * dist.get_world_size()
        assert_rows_close(total.flatten(1), expected[name][experts].flatten(1).double(), 0.08)


def assert_a_checkpoint_keeps_every_rank(folder):
    def random_weights():
        return quantized(random_layer(9, EXPERTS, 3, 40, 24, "cpu", biases=True), "nvfp4")

    layer = random_weights()
    checkpoint.save(parallel(layer).state_dict(), checkpoint_id=folder / "saved")
    module = parallel(random_weights())
    state = module.state_dict()
    checkpoint.load(state, checkpoint_id=folder / "saved")
    module.load_state_dict(state)
    result = module(*(layer[name] for name in TOKEN_TENSORS))
    assert raw(result) == raw(ragtile.moe(**layer, clamp=5))
    plain = random_layer(9, EXPERTS, 3, 40, 24, "cpu", biases=True)
    with pytest.raises(ValueError, match=r"holds weights in .*low_first"):
        parallel(quantized(plain, "nvfp4", nibble_order="high_first")).load_state_dict(state)


def run_rank(folder):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for dtype, width in ((torch.bfloat16, 256), (torch.float32, 131)):
        torch.manual_seed(0)
        layer = random_layer(50 * (ranks - 1), EXPERTS, 3, width, 128, "cpu", dtype, biases=True)
        layer["topk_ids"][::7, 1] = EXPERTS
        if dtype == torch.float32:
            layer["topk_ids"] %= EXPERTS // 2  # the last ranks receive nothing
        own = EXPERTS // ranks
        tokens = slice(max(rank - 1, 0) * 50, rank * 50)  # rank 0 has none
        assert_matches_one_process(layer, tokens, slice(rank * own, (rank + 1) * own))
    assert_a_checkpoint_keeps_every_rank(folder)
    with pytest.raises(ValueError, match=f"3 experts, which {ranks} ranks cannot share"):
        parallel({name: layer[name][:3] for name in WEIGHTS})
    with pytest.raises(ValueError, match="but gate_up has format nvfp4"):
        parallel(quantized(layer, "nvfp4"), **FP8_ACTIVATIONS)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_over_gloo_match_one_process(ranks, tmp_path):
    on_ranks(ranks, run_rank, tmp_path)


@pytest.mark.gpu
def test_one_rank_over_nccl_matches_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    join("nccl", 0, 1, tmp_path)
    try:
        layer = random_layer(150, EXPERTS, 3, 256, 128, "cuda", biases=True)
        assert_matches_one_process(layer, slice(None), slice(None))
    finally:
        dist.destroy_process_group()


@given(dtype=st.sampled_from([torch.bfloat16, torch.float32]), exponent=st.integers(-100, 120))
def test_a_received_row_quantizes_to_the_bytes_that_were_sent(device, dtype, exponent):
    x = torch.randn(512, 128, dtype=torch.float64) * torch.rand(512, 128) ** 8 * 2.0**exponent
    sent = ragtile.quantize(x.to(device, dtype), "fp8_1x128")
    again = ragtile.quantize(ragtile.dequantize(sent, dtype), "fp8_1x128")
    assert (raw(again.data), raw(again.scales)) == (raw(sent.data), raw(sent.scales))
