import itertools

import pytest
import ragtile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import exact_moe, quantized, random_layer, ungated, with_gradients
from operands import assert_rows_close
from reference import FLOATS, raw
from rounded_layer import TOLERANCE, RoundedLayer
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

WEIGHTS = ("gate_up", "down")
GATINGS = [
    {},
    {"activation": "gelu"},
    {"activation": "gelu_tanh", "clamp": 1.5},
    {"activation": "quick_gelu", "clamp": 2, "up_offset": 1, "interleaved": True},
    {"activation": "relu2", "gated": False},
]


def as_rows(name, gradient):
    """A token has too few routing weights to be a row."""
    return gradient.flatten() if name == "topk_weights" else gradient.flatten(0, -2)


def assert_matches_the_reference(layer, dy, **options):
    actual = with_gradients(ragtile.moe, layer, dy, **options)
    assert raw(actual.pop("result")) == raw(ragtile.moe(**layer, **options))
    expected = RoundedLayer(**layer, **options).gradients(dy)
    for name, gradient in actual.items():
        assert gradient.dtype == layer[name].dtype
        assert_rows_close(gradient.flatten(), expected[name].flatten(), TOLERANCE)
        # A BF16 value that rounds the other way can change a block's scale, and so all its codes.
        assert_rows_close(as_rows(name, gradient), as_rows(name, expected[name]), 0.05)


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert raw(first[name]) == raw(second[name]), name


@settings(max_examples=25)
@given(
    tokens=st.integers(40, 400),
    top_k=st.integers(1, 3),
    h=st.sampled_from([128, 200, 259]),
    i=st.sampled_from([128, 256, 192, 201]),
    dtype=st.sampled_from(FLOATS),
    biases=st.booleans(),
    gating=st.sampled_from(GATINGS),
)
def test_each_gradient_matches_the_reference(device, tokens, top_k, h, i, dtype, biases, gating):
    layer = random_layer(tokens, 4, top_k, h, i, device, dtype, biases)
    layer["topk_ids"][1::7, 1:] = -1
    layer = ungated(layer) if "gated" in gating else layer
    assert_matches_the_reference(layer, torch.randn_like(layer["hidden"]), **gating)


@pytest.mark.parametrize(
    ("tokens", "experts", "h", "i"), [(300, 2, 128, 1152), (4500, 8, 256, 384)]
)
def test_wide_experts_and_many_tiles(device, tokens, experts, h, i):
    layer = random_layer(tokens, experts, 2, h, i, device)
    assert_matches_the_reference(layer, torch.randn_like(layer["hidden"]))


@pytest.mark.parametrize("gating", [GATINGS[0], GATINGS[1], GATINGS[3] | {"clamp": 9}])
def test_gradients_are_near_float64_and_repeat(device, gating):
    layer = random_layer(260, 4, 2, 256, 192, device, biases=True)
    dy = torch.randn_like(layer["hidden"])
    actual = with_gradients(ragtile.moe, layer, dy, **gating)
    assert_same_bits(actual, with_gradients(ragtile.moe, layer, dy, **gating))
    for name, exact in with_gradients(exact_moe, layer, dy, **gating).items():
        assert_rows_close(actual[name].flatten(), exact.double().flatten(), 0.07)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({"format": "fp8_128x128"}, {}),
        ({"format": "fp8_1x128"}, {}),
        ({"format": "per_channel"}, {}),
        ({"format": "mxfp8"}, {}),
        ({"format": "mxfp4", "scale_layout": "swizzled"}, {}),
        ({"format": "mxfp4"}, {"activation_format": "fp8_1x128"}),
        ({"format": "nvfp4", "nibble_order": "high_first"}, GATINGS[3]),
    ],
)
@pytest.mark.parametrize(("tokens", "h", "i"), [(9, 256, 128), (150, 201, 131)])
def test_frozen_weights_pass_gradients_on(device, layout, options, tokens, h, i):
    layer = quantized(random_layer(tokens, 3, 2, h, i, device, biases=True), **layout)
    assert_matches_the_reference(layer, torch.randn_like(layer["hidden"]), **options)


@pytest.mark.parametrize("i", [128, 72])
def test_a_gradient_does_not_depend_on_which_others_are_wanted(device, i):
    layer = random_layer(70, 3, 2, 128, i, device, biases=True)
    every = with_gradients(ragtile.moe, layer, layer["hidden"])
    names = [name for name in every if name != "result"]
    for wanted in itertools.chain(*(itertools.combinations(names, count) for count in (1, 2))):
        leaves = {name: layer[name].clone().requires_grad_() for name in wanted}
        ragtile.moe(**layer | leaves).backward(layer["hidden"])
        assert_same_bits({n: t.grad for n, t in leaves.items()}, {n: every[n] for n in wanted})


def saved_bytes(call, inputs):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = call()
    assert result.grad_fn is not None
    known = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return sum(size for address, size in sizes.items() if address not in known)


@pytest.mark.parametrize("frozen", [False, True])
def test_only_the_routing_and_the_preactivations_are_saved(device, frozen):
    tokens, top_k, i = 300, 3, 128
    layer = random_layer(tokens, 4, top_k, 512, i, device)
    inputs = [layer[name].requires_grad_() for name in ("hidden", "topk_weights")]
    for name in WEIGHTS:
        if frozen:
            layer[name] = ragtile.quantize(layer[name], "nvfp4")
            inputs += layer[name].data, layer[name].scales, layer[name].global_scale
        else:
            layer[name] = ragtile.WeightCache(layer[name].requires_grad_())
            inputs += layer[name]._copies
    each_slot = saved_bytes(lambda: ragtile.moe(**layer), inputs) / (tokens * top_k)
    assert 4 * i + 8 <= each_slot < 4 * i + 9


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("names", [WEIGHTS, WEIGHTS[:1], WEIGHTS[1:]])
def test_accumulating_adds_the_unrounded_gradient(device, names, compiled):
    torch.compiler.reset()
    layer = random_layer(150, 3, 2, 128, 128, device, torch.float32)
    expected = with_gradients(ragtile.moe, layer, layer["hidden"])
    leaves = {name: layer[name].clone().requires_grad_() for name in WEIGHTS}
    totals = [torch.ones_like(layer[name]) if name in names else None for name in WEIGHTS]
    moe = (
        torch.compile(ragtile.moe, fullgraph=True, backend="aot_eager") if compiled else ragtile.moe
    )
    for _ in range(2):
        moe(**layer | leaves, accumulate_into=tuple(totals)).backward(layer["hidden"])
    for name, total in zip(WEIGHTS, totals, strict=True):
        if total is None:
            assert torch.equal(leaves[name].grad, 2 * expected[name])
        else:
            assert leaves[name].grad is None
            torch.testing.assert_close(total, 1 + 2 * expected[name])


def test_bad_accumulators_are_named():
    layer = random_layer(5, 3, 2, 16, 8, "cpu", torch.float32)
    total = torch.zeros(3, 16, 16)
    for arguments, error, message in [
        ({"accumulate_into": total}, TypeError, "it must be a pair"),
        ({"accumulate_into": (total.half(), None)}, TypeError, r"into\[0\] is torch.float16"),
        ({"accumulate_into": (None, total)}, ValueError, r"into\[1\] has shape \[3, 16, 16\]"),
        ({"accumulate_into": (total.mT, None)}, ValueError, "must be contiguous"),
        ({"accumulate_into": (None, layer["down"])}, ValueError, "overlaps down"),
        (
            {"accumulate_into": (total, total.view(-1)[:384].view(3, 16, 8))},
            ValueError,
            "overlaps accumulate_into",
        ),
        (quantized(layer) | {"accumulate_into": (total, None)}, TypeError, "has no gradient"),
    ]:
        with pytest.raises(error, match=message):
            ragtile.moe(**layer | arguments)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(("h", "i"), [(40, 24), (128, 128)])
@pytest.mark.parametrize("tokens", [0, 200])
def test_what_is_unused_gets_zeros_though_fresh_memory_is_nan(device, monkeypatch, tokens, h, i):
    layer = random_layer(tokens, 4, 2, h, i, device, biases=True)
    ids = layer["topk_ids"]
    ids[ids == 1], ids[::2] = 4, -1
    expected = with_gradients(ragtile.moe, layer, layer["hidden"])
    new_empty = torch.Tensor.new_empty

    def full_of_nan(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else -1)

    monkeypatch.setattr(torch.Tensor, "new_empty", full_of_nan)
    with torch.autograd.detect_anomaly():
        actual = with_gradients(ragtile.moe, layer, layer["hidden"])
    assert_same_bits(actual, expected)
    assert not actual["hidden"][::2].any()
    assert not actual["topk_weights"][(ids < 0) | (ids > 3)].any()
    assert not any(actual[name][1].any() for name in (*WEIGHTS, "gate_up_bias", "down_bias"))


def test_strided_inputs_an_expanded_dy_and_an_expert_map(device):
    layer = random_layer(90, 3, 2, 128, 128, device, biases=True)
    dy = layer["hidden"][:1, :1].expand(90, 128)
    expected = with_gradients(ragtile.moe, layer, dy.contiguous())
    strided = {name: tensor.mT.contiguous().mT for name, tensor in layer.items()}
    strided["topk_ids"] = strided["topk_ids"] + 2
    expert_map = torch.arange(-2, 3, dtype=torch.int32, device=device).clamp(min=-1)
    assert_same_bits(with_gradients(ragtile.moe, strided, dy, expert_map=expert_map), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_and_autocast(device, reentrant):
    layer = random_layer(60, 3, 2, 128, 128, device, torch.float32)

    def gradients(run):
        leaves = [layer[name].clone().requires_grad_() for name in ("hidden", *WEIGHTS)]
        with torch.autocast(device.type, torch.bfloat16):
            result = run(*leaves, layer["topk_ids"], layer["topk_weights"])
        assert result.dtype == torch.bfloat16
        result.backward(layer["hidden"].bfloat16())
        return [raw(leaf.grad) for leaf in leaves]

    recomputed = gradients(lambda *call: checkpoint(ragtile.moe, *call, use_reentrant=reentrant))
    assert recomputed == gradients(ragtile.moe)


def test_saved_tensors_can_be_offloaded_or_come_from_inference_mode(device):
    layer = random_layer(60, 3, 2, 72, 40, device)
    expected = with_gradients(ragtile.moe, layer, layer["hidden"])
    with torch.autograd.graph.save_on_cpu():
        assert_same_bits(with_gradients(ragtile.moe, layer, layer["hidden"]), expected)
    with torch.inference_mode():
        inputs = {name: layer[name].clone() for name in ("hidden", "topk_ids", "topk_weights")}
    layer["gate_up"].requires_grad_()
    ragtile.moe(**layer | inputs).backward(layer["hidden"])
    assert raw(layer["gate_up"].grad) == raw(expected["gate_up"])


@pytest.mark.gpu
def test_a_captured_step_follows_new_routing():
    layer, other = (random_layer(200, 4, 2, 256, 128, "cuda") for _ in range(2))
    with_gradients(ragtile.moe, layer, layer["hidden"])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = with_gradients(ragtile.moe, layer, layer["hidden"])
    for name, tensor in layer.items():
        tensor.copy_(other[name])
    graph.replay()
    assert_same_bits(captured, with_gradients(ragtile.moe, other, other["hidden"]))


def test_a_parameter_that_asks_for_fp32_gets_an_unrounded_gradient(device):
    layer = random_layer(60, 3, 2, 128, 128, device, biases=True)
    names = (*WEIGHTS, "down_bias")
    wide = with_gradients(
        ragtile.moe, layer | {n: layer[n].float() for n in names}, layer["hidden"]
    )
    for name in names:
        layer[name].requires_grad_().grad_dtype = torch.float32
    ragtile.moe(**layer).backward(layer["hidden"])
    assert_same_bits({n: layer[n].grad for n in names}, {n: wide[n] for n in names})


def test_flops_are_counted(device):
    layer = random_layer(10, 3, 2, 64, 32, device)
    forward = 2 * 10 * 2 * 3 * 64 * 32
    for run, products in [
        (lambda: ragtile.moe(**quantized(layer, "nvfp4")), 1),
        (lambda: with_gradients(ragtile.moe, quantized(layer, "nvfp4"), layer["hidden"]), 2),
        (lambda: with_gradients(ragtile.moe, layer, layer["hidden"]), 3),
    ]:
        with FlopCounterMode(display=False) as counter:
            run()
        assert counter.get_total_flops() == products * forward
