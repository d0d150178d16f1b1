"""Low-rank adapters inside `moe`."""

import pytest
import ragtile
import torch
from layers import exact_moe, only_tokens, quantized, random_layer, ungated, with_gradients
from operands import assert_rows_close
from per_token import PER_TOKEN
from reference import raw

GPT_OSS = {"activation": "quick_gelu", "clamp": 7, "up_offset": 1, "interleaved": True}
STACKS = ("gate_up", "down")


def with_factors(layer, rank, dtype=torch.float32, stacks=STACKS, size=1.0):
    """At a size of 1, an adapter is as large as its weight. `b` lies as PEFT's does."""
    factors = {}
    for name in stacks:
        count, n, k = layer[name].shape
        factors[f"{name}_a"] = torch.randn(count, rank, k) / k**0.5
        factors[f"{name}_b"] = size * torch.randn(n, rank, count).permute(2, 0, 1) / rank**0.5
    device = layer["hidden"].device
    return layer | {name: factor.bfloat16().to(device, dtype) for name, factor in factors.items()}


def adapted_moe(**arguments):
    for name in STACKS:
        if f"{name}_a" in arguments:
            arguments[f"{name}_adapter"] = arguments.pop(f"{name}_a"), arguments.pop(f"{name}_b")
    return ragtile.moe(**arguments)


def merged_moe(activation_format=None, **arguments):
    for name in STACKS:
        stack = arguments[name]
        if isinstance(stack, ragtile.Quantized):
            stack = ragtile.dequantize(stack, torch.float32)
        if f"{name}_a" in arguments:
            stack = (
                stack + arguments.pop(f"{name}_b").double() @ arguments.pop(f"{name}_a").double()
            )
        arguments[name] = stack
    return exact_moe(**arguments)


def assert_close_to_merged(layer, tolerance, **options):
    """Each token's result and gradient, and each expert's."""
    dy = torch.randn_like(layer["hidden"])
    found, expected = (with_gradients(f, layer, dy, **options) for f in (adapted_moe, merged_moe))
    for name, value in expected.items():
        rows = (1, -1) if name == "topk_weights" else (len(value), -1)
        assert (found[name].shape, found[name].dtype) == (value.shape, layer.get(name, dy).dtype)
        assert_rows_close(found[name].reshape(rows), value.reshape(rows).double(), tolerance)


@pytest.mark.parametrize(
    ("tokens", "h", "i", "rank", "dtype", "gating"),
    [
        (3, 256, 128, 16, torch.bfloat16, {}),
        (300, 640, 288, 8, torch.bfloat16, GPT_OSS),
        (90, 259, 77, 37, torch.float16, {"activation": "gelu"}),
        (90, 128, 96, 1, torch.float32, {}),
    ],
)
def test_adapters_alone_have_the_precision_of_bf16(device, tokens, h, i, rank, dtype, gating):
    """The weights are zeros, so that FP8 rounds nothing in the backward pass."""
    layer = random_layer(tokens, 6, 2, h, i, device, dtype, biases=True)
    layer["topk_ids"][::5, 0] = -1
    layer["topk_ids"][layer["topk_ids"] == 4] = 1
    layer = quantized(layer | {name: layer[name] * 0 for name in STACKS}, "nvfp4")
    # With one rank, a row's only sum can cancel.
    tolerance = 0.025 if rank > 1 else 0.5
    assert_close_to_merged(with_factors(layer, rank, dtype), tolerance, **gating)


@pytest.mark.parametrize("stacks", [STACKS, STACKS[:1], STACKS[1:]], ids=" ".join)
@pytest.mark.parametrize(
    ("format", "options"),
    [("nvfp4", {}), ("int4_g32", PER_TOKEN), ("fp8_128x128", {}), (None, {})],
    ids=str,
)
def test_it_is_the_layer_with_merged_weights(device, format, options, stacks):
    layer = random_layer(120, 4, 2, 256, 128, device, biases=True)
    layer = quantized(layer, format) if format else layer
    assert_close_to_merged(with_factors(layer, 16, stacks=stacks), 0.14, **options)


def test_experts_may_be_ungated(device):
    layer = quantized(ungated(random_layer(60, 4, 2, 256, 160, device)), "mxfp4")
    assert_close_to_merged(with_factors(layer, 16), 0.1, activation="relu2", gated=False)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_a_new_adapter_changes_nothing(device, format):
    layer = quantized(random_layer(50, 6, 2, 256, 128, device, biases=True), format)
    assert torch.equal(adapted_moe(**with_factors(layer, 8, size=0)), ragtile.moe(**layer))


def test_fp8_does_not_drown_a_small_adapter(device):
    """Its change to the activations is a fraction of FP8's step."""
    layer = quantized(random_layer(50, 4, 2, 256, 256, device, torch.float32))
    adapted = with_factors(layer, 8, stacks=["gate_up"], size=0.03)
    change = adapted_moe(**adapted) - ragtile.moe(**layer)
    assert_rows_close(change, merged_moe(**adapted) - merged_moe(**layer), 0.25)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_a_token_has_the_same_bits_in_every_batch_and_in_training(device, format):
    layer = with_factors(quantized(random_layer(200, 6, 2, 288, 128, device), format), 24)
    whole, dy = adapted_moe(**layer), torch.randn_like(layer["hidden"])
    for count in (1, 7, 50):
        assert raw(adapted_moe(**only_tokens(layer, slice(count)))) == raw(whole[:count])
    first, second = (with_gradients(adapted_moe, layer, dy) for _ in range(2))
    assert raw(first["result"]) == raw(whole)
    assert list(map(raw, first.values())) == list(map(raw, second.values()))


@pytest.mark.parametrize("name", ["hidden", "gate_up_a", "gate_up_b", "down_a", "down_b"])
def test_one_gradient_alone_has_the_same_bits(device, name):
    layer = with_factors(quantized(random_layer(40, 3, 2, 128, 64, device), "mxfp4"), 4)
    dy, leaf = torch.randn_like(layer["hidden"]), layer[name].detach().requires_grad_()
    (alone,) = torch.autograd.grad(adapted_moe(**layer | {name: leaf}), leaf, dy)
    assert torch.equal(alone, with_gradients(adapted_moe, layer, dy)[name])


def test_no_tokens_give_gradients_of_zero(device):
    layer = with_factors(quantized(random_layer(0, 3, 2, 128, 64, device), "mxfp4"), 4)
    gradients = with_gradients(adapted_moe, layer, layer["hidden"])
    assert not any(gradient.any() for gradient in gradients.values())


def test_it_saves_no_row_for_a_slot_but_the_first_product(device):
    layer = with_factors(quantized(random_layer(512, 4, 4, 256, 64, device), "nvfp4"), 4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        with_gradients(adapted_moe, layer, layer["hidden"])
    assert [shape for shape in saved if shape[0] == 512 * 4] == [(512 * 4, 2 * 64)]


def test_cached_experts_take_adapters(device):
    layer = with_factors(quantized(random_layer(9, 6, 2, 256, 128, device), "nvfp4"), 8)
    stacks = [layer[name] for name in STACKS]
    cache = ragtile.ExpertCache(ragtile.ExpertCache.size_for(*stacks, 7), device)
    cached = dict(zip(STACKS, cache.add(*stacks), strict=True))
    assert raw(adapted_moe(**layer | cached)) == raw(adapted_moe(**layer))


def test_it_compiles_with_the_same_bits(device):
    layer = with_factors(quantized(random_layer(20, 3, 2, 128, 64, device), "nvfp4"), 4)
    compiled = torch.compile(adapted_moe, fullgraph=True, backend="aot_eager")
    found, expected = (with_gradients(f, layer, layer["hidden"]) for f in (compiled, adapted_moe))
    assert list(map(raw, found.values())) == list(map(raw, expected.values()))


def test_bad_adapters_are_refused(device):
    layer = quantized(random_layer(5, 3, 2, 128, 64, device))
    a, b = torch.ones(3, 4, 64, device=device), torch.ones(3, 128, 4, device=device)
    for error, message, change in [
        (ValueError, r"gate_up_adapter's a has shape \[3, 4, 64\]", {"gate_up_adapter": (a, b)}),
        (ValueError, r"b has shape .* must be \[3, 128, 2\]", {"down_adapter": (a[:, :2], b)}),
        (ValueError, "down_adapter has rank 0", {"down_adapter": (a[:, :0], b[..., :0])}),
        (TypeError, "down_adapter is of type Tensor; it must be a pair", {"down_adapter": a}),
        (TypeError, "down_adapter's b", {"down_adapter": (a, None)}),
    ]:
        with pytest.raises(error, match=message):
            ragtile.moe(**layer | change)
    layer["hidden"] = ragtile.quantize(layer["hidden"], "fp8_1x128")
    with pytest.raises(ValueError, match="hidden is quantized, but gate_up_adapter takes plain"):
        ragtile.moe(**layer, gate_up_adapter=(b.mT, b))


def test_factors_and_biases_may_be_from_inference_mode(device):
    layer = quantized(random_layer(12, 3, 2, 256, 160, device, biases=True), "nvfp4")
    layer = with_factors(layer, 4)
    with torch.inference_mode():
        frozen = {
            name: layer[name].clone() for name in layer if name.endswith(("_a", "_b", "bias"))
        }

    def gradients(arguments):
        inputs = {name: layer[name].clone().requires_grad_() for name in ("hidden", "topk_weights")}
        return torch.autograd.grad(adapted_moe(**arguments | inputs).sum(), [*inputs.values()])

    assert list(map(raw, gradients(layer | frozen))) == list(map(raw, gradients(layer)))
