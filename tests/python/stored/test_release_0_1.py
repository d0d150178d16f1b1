"""Everything that users stored with release 0.1 opens, and gives the values that it gave then."""

import contextlib
import datetime

import pytest
import ragtile
import torch
import torch.distributed as dist
import transformers
from operands import assert_rows_close
from ragtile.integrations import transformers as integration
from ranks import on_ranks, weight_quantizations, whole
from releases import (
    WRITTEN_BY_0_1,
    assert_gives_stored_output,
    blank_expert_parallel,
    describe_values,
    read_json,
    run_command,
)
from torch.distributed import checkpoint

CONVERSIONS = read_json("converted.json")
EXPERT_WEIGHTS = ["plain", "cached", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"]


def unpickle(name, device):
    return torch.load(WRITTEN_BY_0_1 / name, map_location=device, weights_only=False)


def assert_uses_a_cache(call, case, weight, refresh):
    with weight_quantizations() as shapes:
        call(*case["inputs"])
    assert shapes == []
    weight.data.neg_()
    assert not torch.equal(call(*case["inputs"]), case["output"])
    weight.data.neg_()
    refresh()
    assert_gives_stored_output(call, case)


def assert_trains(module, case):
    module(*case["inputs"]).sum().backward()
    assert [bool(whole(p.grad).any()) for p in module.parameters()] == [True] * len(case["state"])


def test_saved_quantized_tensors_decode_to_the_same_values(device):
    tensors = torch.load(WRITTEN_BY_0_1 / "quantized.pt", map_location=device, weights_only=True)
    assert {q.device.type for q in tensors.values()} == {device.type}
    assert describe_values(tensors, device) == read_json("quantized.json")


@pytest.mark.parametrize("name", read_json("quantized.json"))
def test_saved_quantized_tensors_keep_their_attributes(name):
    q = torch.load(WRITTEN_BY_0_1 / "quantized.pt", weights_only=True)[name]
    options = ("global_scale", "scale_layout", "nibble_order", "shape")
    wrapped = ragtile.Quantized(q.data, q.scales, q.format, **{n: getattr(q, n) for n in options})
    assert describe_values({name: wrapped})[name] == read_json("quantized.json")[name]


@pytest.mark.parametrize("name", read_json("quantized.json"))
def test_saved_quantized_weights_multiply(device, name):
    weights = torch.load(WRITTEN_BY_0_1 / "quantized.pt", weights_only=True)[name].to(device)
    groups, _, columns = weights.shape
    a = rows = torch.randn(20, columns, dtype=torch.bfloat16, device=device)
    if weights.format.startswith("fp8"):
        a = ragtile.quantize(rows, "fp8_1x128")
        rows = ragtile.dequantize(a, torch.float32)
    offs = torch.tensor([0, 20][-groups:], dtype=torch.int32, device=device)
    expected = rows.double() @ ragtile.dequantize(weights, torch.float32)[-1].double().T
    assert_rows_close(ragtile.grouped_gemm(a, weights, offs, out_dtype=torch.float32), expected)


@pytest.mark.parametrize("name", ["plain", "cached"])
def test_a_pickled_grouped_linear_runs_and_trains(device, name):
    case = unpickle("grouped_linear.pt", device)[name]
    module = case["module"]
    assert (module.groups, module.out_features, module.in_features) == module.weight.shape
    assert_gives_stored_output(module, case)
    assert_trains(module, case)
    if name == "cached":
        assert_uses_a_cache(module, case, module.weight, module.cache_weights)


def test_a_grouped_linear_loads_its_state_dict(device):
    case = unpickle("grouped_linear.pt", device)["cached"]
    module = ragtile.nn.GroupedLinear(2, 33, 9, device=device, dtype=torch.bfloat16)
    module.load_state_dict(case["state"])
    assert_gives_stored_output(module, case)


def test_a_pickled_weight_cache_follows_its_weight(device):
    case = unpickle("weight_cache.pt", device)

    def multiply(x, offs):
        return ragtile.grouped_linear(x, case["cache"], offs)

    assert torch.equal(case["cache"].weight, case["weight"].mT)
    assert_gives_stored_output(multiply, case)
    assert_uses_a_cache(multiply, case, case["weight"], case["cache"].refresh)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_pickled_transformers_experts_keep_their_caches(device, kind):
    case = unpickle("transformers_experts.pt", device)[kind]
    integration.register()
    config = transformers.AutoConfig.for_model(**case["config"])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="ragtile")
    experts = model.model.layers[0].mlp.experts
    experts.__setstate__(case["attributes"])
    assert_gives_stored_output(experts, case)
    assert_uses_a_cache(experts, case, experts.down_proj, lambda: integration.cache_weights(model))


@pytest.fixture
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@contextlib.contextmanager
def process_group(backend, rank, ranks, folder):
    store = dist.FileStore(str(folder / "store"), ranks)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.fixture
def _one_rank(device, tmp_path, _loopback):
    with process_group("nccl" if device.type == "cuda" else "gloo", 0, 1, tmp_path):
        yield


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize("name", EXPERT_WEIGHTS)
def test_a_pickled_expert_parallel_runs(device, name):
    case = unpickle("expert_parallel.pt", device)[name]
    module = case["module"]
    assert module.group is None
    assert_gives_stored_output(module, case)
    if not case["encoding"]:
        assert_trains(module, case)
    if name == "cached":
        for weight in (module.experts.gate_up, module.experts.down):
            assert_uses_a_cache(module, case, weight, module.cache_weights)


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize("name", EXPERT_WEIGHTS)
def test_an_expert_parallel_loads_its_state_dict(device, name):
    case = unpickle("expert_parallel.pt", device)[name]
    module = blank_expert_parallel(case)
    module.load_state_dict(case["state"])
    assert_gives_stored_output(module, case)


def resume_rank():
    rank = torch.distributed.get_rank()
    cases = torch.load(WRITTEN_BY_0_1 / f"expert_parallel_rank_{rank}_of_2.pt", weights_only=True)
    from_checkpoint = {name: blank_expert_parallel(c).state_dict() for name, c in cases.items()}
    checkpoint.load(from_checkpoint, checkpoint_id=WRITTEN_BY_0_1 / "expert_parallel_checkpoint")
    for name, case in cases.items():
        for state in (case["state"], from_checkpoint[name]):
            module = blank_expert_parallel(case)
            module.load_state_dict(state)
            assert_gives_stored_output(module, case)


def test_two_ranks_resume_from_state_dicts_and_from_a_distributed_checkpoint():
    on_ranks(2, resume_rank)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_converted_checkpoint_loads_to_the_same_values(device, name):
    tensors = ragtile.load(WRITTEN_BY_0_1 / "converted" / name)
    assert describe_values(tensors, device) == CONVERSIONS[name]["values"]


@pytest.mark.parametrize("name", CONVERSIONS)
def test_the_same_command_converts_to_the_same_values(name, tmp_path):
    options = CONVERSIONS[name]["options"].split()
    if "bfloat16" in CONVERSIONS[name]["values"]["model.layers.0.mlp.experts.down_proj"]:
        options += ["--exclude", "experts"]  # Release 0.1 kept them in most formats.
    elif "nvfp4" in options:
        options += ["--set", "*=nvfp4"]  # It gave the other layers 4 bits too.
    run_command("quantize", WRITTEN_BY_0_1 / "converted/source", tmp_path / name, *options)
    assert describe_values(ragtile.load(tmp_path / name)) == CONVERSIONS[name]["values"]
