"""FSDP2's `fully_shard`, with weights gathered in FP8."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import ragtile
import torch
import torch.distributed as dist
import transformers
from layers import TOKEN_TENSORS, random_layer
from manual import run_recipe
from operands import offsets
from ragtile.integrations import transformers as integration
from ranks import on_ranks, one_rank, own_share, weight_quantizations, whole, world_mesh
from reference import raw
from small_lm import STACKS, small_lm, texts
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from versions import needs

STEPS, MICRO_BATCHES = 6, 2
# With a wider reduce_dtype, a weight that is gathered in FP8 may get an unrounded gradient.
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)


def sharded(model, device="cpu", **options):
    options = {"mesh": world_mesh(device), "mp_policy": BF16} | options
    for module in (*model.model.layers, model):
        fully_shard(module, **options)
    return model


def cached(model):
    integration.cache_weights(model)
    return model


def train(model, device="cpu", fused=True):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=fused)
    losses = []
    for batch in texts(STEPS * MICRO_BATCHES * 8).to(device).chunk(STEPS):
        for text in own_share(batch).chunk(MICRO_BATCHES):
            loss = model(text, labels=text).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        return [*losses, model(text, labels=text).loss.item()]


def assert_trains(device="cpu"):
    expected = train(sharded(small_lm("eager"), device), device)
    with weight_quantizations() as shapes:
        names = {"model": small_lm(), "mesh": world_mesh(device), "integration": integration}
        losses = train(run_recipe("training.md", "model.model.layers", **names)["model"], device)
    assert expected[-1] < 0.85 * expected[0]
    assert losses == pytest.approx(expected, rel=0.02)
    own = 4 // dist.get_world_size()
    assert [shape[0] for shape in shapes] == [own] * STACKS * (STEPS + 1)


def test_two_ranks_track_bf16_and_quantize_their_shards_once_for_each_step():
    on_ranks(2, assert_trains)


def test_one_rank_tracks_bf16_and_quantizes_once_for_each_step(device):
    with one_rank(device):
        assert_trains(device)


def results(model, text):
    output = model(text, labels=text)
    output.loss.backward()
    return [raw(output.logits.detach()), *(raw(whole(p.grad)) for p in model.parameters())]


def assert_has_the_bits_of_one_process(kind, experts, variant):
    def build():
        model = small_lm(kind=kind, experts=experts)
        if variant == "checkpointed":
            model.gradient_checkpointing_enable()
        return model

    options = {
        "offloaded": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
        "kept gathered": {"reshard_after_forward": False},
    }.get(variant, {})
    if variant == "hybrid":
        options["mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    alone, text = build(), own_share(texts(4))
    for parameter in alone.parameters():  # Casting the model would round its rotary buffers too.
        parameter.data = parameter.data.bfloat16()
    expected = results(sharded(build(), **options), text)
    assert expected[0] == raw(alone(text).logits.detach())
    assert results(sharded(cached(build()), **options), text) == expected
    assert results(cached(sharded(build(), **options)), text) == expected


@pytest.mark.parametrize(
    ("ranks", "kind", "experts", "variant"),
    [
        (2, "qwen3_moe", 4, "checkpointed"),
        (2, "gpt_oss", 3, "kept gathered"),
        (4, "qwen3_moe", 3, "offloaded"),
        (4, "gpt_oss", 4, "hybrid"),
    ],
)
def test_the_fp8_gather_changes_no_bit(ranks, kind, experts, variant):
    on_ranks(ranks, assert_has_the_bits_of_one_process, kind, experts, variant)


def layer_and_inputs(device="cpu", groups=4):
    layer = ragtile.nn.GroupedLinear(groups, 200, 136, device=device, dtype=torch.bfloat16)
    x = torch.randn(20 * groups, 200, device=device, dtype=torch.bfloat16, requires_grad=True)
    return layer, (x, offsets([20] * groups, device))


def assert_matches(layer, plain, inputs):
    def values(module):
        module.zero_grad()
        inputs[0].grad = None
        y = module(*inputs)
        y.backward(y.detach())
        return [raw(t) for t in (y.detach(), inputs[0].grad, whole(module.weight.grad))]

    assert values(layer) == values(plain)


def gathering(plain, **options):
    layer = copy.deepcopy(plain)
    layer.cache_weights(automatic=True)
    options = {"reshard_after_forward": True} | options
    return fully_shard(layer, mesh=world_mesh(plain.weight.device), **options)


@pytest.mark.parametrize("compiled", [False, True])
def test_one_rank_has_the_bits_of_an_unsharded_layer(device, compiled):
    plain, inputs = layer_and_inputs(device)
    with one_rank(device):
        layer = gathering(plain)
        if compiled:
            torch.compiler.reset()
            layer.forward = torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
        for _ in range(2):
            assert_matches(layer, plain, inputs)
            plain.reset_parameters()
            with torch.no_grad():
                for own, new in zip(layer.parameters(), plain.parameters(), strict=True):
                    own.to_local().copy_(new)
        with torch.inference_mode():
            assert raw(layer(*inputs)) == raw(plain(*inputs))


@needs("torch", "2.12", "FSDP2 cannot do this")
def test_the_first_gather_may_be_in_inference_mode():
    plain, inputs = layer_and_inputs()
    with one_rank(torch.device("cpu")):
        layer = gathering(plain)
        with torch.inference_mode():
            assert raw(layer(*inputs)) == raw(plain(*inputs))


def test_a_shard_follows_writes_through_data_and_through_a_kept_pointer(device):
    plain, inputs = layer_and_inputs(device)
    with one_rank(device):
        layer = gathering(plain)
        alias = torch.from_dlpack(layer.weight.detach().to_local())
        assert_matches(layer, plain, inputs)
        for weight in (layer.weight.data.to_local(), plain.weight.data):
            weight[1, 3, 77] += 1
        assert_matches(layer, plain, inputs)
        for weight in (alias, plain.weight.data):
            weight[2, 5].mul_(1.3)
        assert_matches(layer, plain, inputs)


def test_a_checkpoint_that_is_loaded_later_is_gathered(tmp_path):
    (plain, inputs), other = layer_and_inputs(), layer_and_inputs()[0]
    with one_rank(torch.device("cpu")):
        layer = gathering(other)
        assert_matches(layer, other, inputs)
        checkpoint.save(plain.state_dict(), checkpoint_id=tmp_path)
        checkpoint.load(state := layer.state_dict(), checkpoint_id=tmp_path)
        layer.load_state_dict(state)
        assert_matches(layer, plain, inputs)


def test_a_gathered_weight_accumulates_into_a_tensor(device):
    plain, inputs = layer_and_inputs(device)
    totals = torch.zeros(2, *plain.weight.shape, device=device)
    with one_rank(device):
        for layer, total in zip((gathering(plain), plain), totals, strict=True):
            layer(*inputs, accumulate_into=total).sum().backward()
    assert totals.any()
    assert raw(totals[0]) == raw(totals[1])


def gathered_and_saved_bytes(automatic):
    layer = ragtile.nn.GroupedLinear(8, 512, 512, bias=False, dtype=torch.bfloat16)
    layer.cache_weights(automatic, automatic=automatic)
    fully_shard(layer, mesh=world_mesh(), reshard_after_forward=True)
    x = torch.randn(8, 512, dtype=torch.bfloat16, requires_grad=True)
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    gathered, saved, gather = [], [], getattr(dist, name)

    def counted(output_tensor, *arguments, **options):
        gathered.append(output_tensor.nbytes)
        return gather(output_tensor, *arguments, **options)

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with mock.patch.object(dist, name, counted), hooks:
        y = layer(x, offsets([1] * 8, "cpu"))
        held = sum(tensor.untyped_storage().size() for tensor in saved)
        y.sum().backward()
    assert x.grad.any()
    return [size / layer.weight.numel() for size in (*gathered, held)]


@pytest.mark.parametrize(("automatic", "bytes_each"), [(False, 2), (True, 1)])
def test_bytes_that_are_gathered_and_that_wait_for_the_backward_pass(automatic, bytes_each):
    for *gathered, held in on_ranks(2, gathered_and_saved_bytes, automatic):
        assert gathered == pytest.approx([bytes_each] * 2, rel=0.001)
        assert held < 0.1  # This is the FP8 copy of x.


def test_sharding_frees_a_cache_that_was_made_before():
    plain, _ = layer_and_inputs()
    plain.cache_weights(automatic=True)
    before = torch.multiprocessing.reductions.StorageWeakRef(plain.weight.untyped_storage())
    with one_rank(torch.device("cpu")):
        fully_shard(plain, mesh=world_mesh())
    gc.collect()
    assert before.expired()


def assert_warns_and_gathers_unquantized():
    plain, inputs = layer_and_inputs()
    for options, reason in (
        ({"shard_placement_fn": lambda _: Shard(1)}, "sharded along dimension 1"),
        ({"reshard_after_forward": 2}, "reshard_after_forward is a number"),
    ):
        with pytest.warns(UserWarning, match=f"GroupedLinear.weight unquantized.*{reason}"):
            layer = gathering(plain, **options)
        assert_matches(layer, plain, inputs)
    late = fully_shard(copy.deepcopy(plain), mesh=world_mesh())
    assert_matches(late, plain, inputs)
    late.cache_weights(automatic=True)
    with pytest.warns(UserWarning, match="before the first forward pass"):
        assert_matches(late, plain, inputs)


def test_what_cannot_be_gathered_in_fp8_is_said():
    on_ranks(4, assert_warns_and_gathers_unquantized)


def assert_a_module_of_one_s_own_gathers_fp8():
    names = run_recipe("training.md", "class Experts", torch=torch, ragtile=ragtile)
    plain = names["Experts"](4, 128, 64)
    layer = fully_shard(copy.deepcopy(plain), mesh=world_mesh())
    weights, ids = torch.rand(9, 4).topk(2)
    inputs = torch.randn(9, 128), ids, weights
    expected = raw(plain(*inputs).detach())
    with weight_quantizations() as shapes:
        assert [raw(layer(*inputs).detach()) for _ in range(2)] == [expected] * 2
    assert shapes == [[2, 128, 128], [2, 128, 64]]


def test_a_module_of_one_s_own_gathers_fp8():
    on_ranks(2, assert_a_module_of_one_s_own_gathers_fp8)


def test_misuse_is_refused():
    plain, inputs = layer_and_inputs()
    with pytest.raises(ValueError, match="GroupedLinear has no parameter 'weights'"):
        ragtile.nn.gather_in_fp8(plain, "weights")
    with pytest.raises(ValueError, match=r"bias has shape \[4, 136\]"):
        ragtile.nn.gather_in_fp8(plain, "bias")
    with pytest.raises(TypeError, match="no parameter is named"):
        ragtile.nn.gather_in_fp8(plain)
    with one_rank(torch.device("cpu")):
        layer = gathering(plain)
        layer.unshard()
        with pytest.raises(RuntimeError, match="reads a weight that FSDP2 gathered in FP8"):
            layer.weight.sum()
        with pytest.raises(ValueError, match="pass transposed=True"):
            ragtile.grouped_linear(torch.ones(80, 136), layer.weight.mT, inputs[1])
        with pytest.raises(ValueError, match="has gathered weight in FP8"):
            layer.cache_weights(False)


def train_as_transformers_distributes_it(folder, options):
    def load(implementation):
        integration.register()
        config = transformers.distributed.DistributedConfig(**options)
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=config, experts_implementation=implementation
        ).train()

    shared = mock.patch(f"{__name__}.own_share", lambda batch: batch)
    with shared if "tp_size" in options else contextlib.nullcontext():
        expected = train(load("eager"), fused=False)
        with weight_quantizations() as shapes:
            losses = train(cached(load("ragtile")), fused=False)
    assert losses == pytest.approx(expected, rel=0.02)
    assert [shape[0] for shape in shapes] == [2] * STACKS * (STEPS + 1)


@pytest.mark.parametrize(
    "options", [{"fsdp_size": 2}, {"fsdp_size": 2, "ep_size": 2}, {"tp_size": 2, "ep_size": 2}]
)
def test_transformers_own_parallelism_quantizes_once_for_each_step(options, tmp_path):
    if not hasattr(transformers.distributed.DistributedConfig, "ep_size"):
        pytest.skip("this transformers has no ep_size")
    small_lm("eager").save_pretrained(tmp_path)
    on_ranks(2, train_as_transformers_distributes_it, tmp_path, options)


@pytest.mark.parametrize("leading", [(6,), (2, 3)])
def test_a_sharded_layer_s_result_may_be_changed_in_place(leading):
    layer = random_layer(6, 2, 2, 32, 16, "cpu")
    call = [layer[name].view(*leading, -1) for name in TOKEN_TENSORS]

    def gradient(module):
        module(*call).add_(call[0]).sum().backward()
        return module.down.grad

    plain = ragtile.nn.Experts(layer["gate_up"], layer["down"])
    with one_rank(torch.device("cpu")):
        sharded = fully_shard(copy.deepcopy(plain), mesh=world_mesh(plain.down.device))
        assert raw(gradient(sharded).to_local()) == raw(gradient(plain))
