"""The expert layer with `activation_format="fp8_per_token"`."""

import pytest
import ragtile
import torch
from layers import FP8_ACTIVATIONS, exact_moe, only_tokens, quantized, random_layer, ungated
from operands import assert_rows_close
from per_token import LAYOUTS, PER_TOKEN, quantized_rows
from reference import raw
from rounded_layer import TOLERANCE, rounded_moe

GPT_OSS = {"activation": "quick_gelu", "clamp": 7, "up_offset": 1, "interleaved": True}
each_format = pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4_g32"])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("h", "i", "dtype", "gating"),
    [
        (2304, 128, torch.bfloat16, {}),
        (288, 96, torch.bfloat16, GPT_OSS),
        (259, 77, torch.bfloat16, {"activation": "gelu"}),
        (192, 1408, torch.float16, {"activation": "gelu_tanh"}),
    ],
    ids=["long", "gpt-oss", "odd", "wide"],
)
def test_a_token_has_the_same_bits_in_every_batch(device, layout, h, i, dtype, gating):
    """On a GPU the GEMMs quantize for up to 6 tokens, and streaming ends after 48."""
    tokens = 500 if device.type == "cuda" else 30
    layer = quantized(random_layer(tokens, 12, 2, h, i, device, dtype, biases=True), **layout)
    layer["topk_ids"][::2, 0], layer["topk_ids"][::7, 1] = 3, -1
    whole = ragtile.moe(**layer, **gating, **PER_TOKEN)
    for count in [*range(1, 9), 17, 24, 25, 48, 49, 200] if device.type == "cuda" else [1]:
        batch = only_tokens(layer, slice(-count, None))
        assert raw(ragtile.moe(**batch, **gating, **PER_TOKEN)) == raw(whole[-count:]), count
    assert_rows_close(whole, exact_moe(**layer, **gating), 0.15)


@each_format
@pytest.mark.parametrize("tokens", [3, 130])
@pytest.mark.parametrize("gating", [{}, GPT_OSS], ids=["silu", "gpt-oss"])
def test_it_rounds_only_where_the_manual_says(device, format, tokens, gating):
    layer = quantized(random_layer(tokens, 8, 2, 320, 192, device, biases=True), format)
    options = gating | PER_TOKEN
    assert_rows_close(ragtile.moe(**layer, **options), rounded_moe(**layer, **options), TOLERANCE)


@each_format
@pytest.mark.parametrize("tokens", [2, 20, 300])
def test_every_form_of_the_call_gives_the_same_bits(device, format, tokens):
    layer = quantized(random_layer(tokens, 8, 2, 384, 1408, device), format)
    hidden, expected = layer["hidden"], raw(ragtile.moe(**layer, **PER_TOKEN))
    for same in (quantized_rows(hidden), hidden.T.contiguous().T, hidden.clone().requires_grad_()):
        assert raw(ragtile.moe(**layer | {"hidden": same}, **PER_TOKEN).detach()) == expected
    assert raw(ragtile.moe(**layer, **PER_TOKEN, max_sms=3)) == expected


@each_format
def test_the_masked_layer_gives_the_bits_of_the_routed_one(device, format):
    layer = quantized(random_layer(3 * 70, 3, 1, 384, 160, device), format)
    layer["topk_ids"][:, 0] = torch.arange(3).repeat_interleave(70)
    layer["topk_weights"].fill_(1)
    counts = torch.tensor([70, 0, 9], dtype=torch.int32, device=device)
    is_valid = (torch.arange(70, device=device) < counts[:, None])[..., None]
    expected = ragtile.moe(**layer, **PER_TOKEN).view(3, 70, -1).where(is_valid, 0)
    rows = layer["hidden"].view(3, 70, -1).where(is_valid, torch.nan)
    for each in (rows, quantized_rows(rows)):
        result = ragtile.masked_moe(each, layer["gate_up"], layer["down"], counts, **PER_TOKEN)
        assert torch.equal(result, expected)


@each_format
def test_a_scale_that_is_expanded_stays_one_in_rows_that_are_sliced(device, format):
    layer = quantized(random_layer(3 * 6, 3, 1, 384, 160, device), format)
    stacks, rows = (layer["gate_up"], layer["down"]), layer["hidden"].view(3, 6, -1)
    whole = quantized_rows(rows)
    sliced = ragtile.Quantized(
        whole.data[:, :4], whole.scales[:, :4].expand(-1, -1, 3), "fp8_1x128"
    )
    counts = torch.tensor([3, 0, 4], dtype=torch.int32, device=device)
    slots = [layer[name].view(3, 6, 1)[:, :4] for name in ("topk_ids", "topk_weights")]
    for call, routing in ((ragtile.masked_moe, [counts]), (ragtile.moe, slots)):
        found, expected = (call(x, *stacks, *routing, **PER_TOKEN) for x in (sliced, rows[:, :4]))
        assert raw(found) == raw(expected)


@pytest.mark.parametrize("shared_format", ["nvfp4", "mxfp4", "fp8_128x128", "mxfp8"])
def test_a_shared_expert_follows_if_it_can(device, shared_format):
    layer = quantized(random_layer(100, 12, 2, 384, 128, device), "nvfp4")
    one = quantized(random_layer(100, 1, 1, 384, 320, device), shared_format)
    one |= {"hidden": layer["hidden"], "topk_weights": torch.ones_like(one["topk_weights"])}
    options = PER_TOKEN | {"shared": (one["gate_up"][0], one["down"][0])}
    whole = ragtile.moe(**layer, **options)
    alone = ragtile.moe(**one, **PER_TOKEN if shared_format.endswith("fp4") else {})
    assert_rows_close(whole, ragtile.moe(**layer, **PER_TOKEN).double() + alone.double())
    for count in (1, 4, 7, 30):
        assert raw(ragtile.moe(**only_tokens(layer, slice(count)), **options)) == raw(whole[:count])


def test_experts_may_be_ungated(device):
    layer = quantized(ungated(random_layer(100, 6, 2, 256, 320, device)), "nvfp4")
    options = {"activation": "relu2", "gated": False}
    whole = ragtile.moe(**layer, **options, **PER_TOKEN)
    assert_rows_close(whole, exact_moe(**layer, **options), 0.15)
    assert raw(ragtile.moe(**only_tokens(layer, slice(2)), **options, **PER_TOKEN)) == raw(
        whole[:2]
    )


@pytest.mark.parametrize("tokens", [2, 100])
def test_rows_that_are_quantized_by_blocks_stay_so(device, tokens):
    plain = random_layer(tokens, 6, 2, 256, 256, device)
    plain["hidden"] = ragtile.quantize(plain["hidden"], "fp8_1x128")
    layer = quantized(plain, "mxfp4")
    assert raw(ragtile.moe(**layer, **PER_TOKEN)) == raw(ragtile.moe(**layer, **FP8_ACTIVATIONS))
    with pytest.raises(ValueError, match="each 128 columns, but gate_up in nvfp4 takes plain rows"):
        ragtile.moe(**quantized(plain, "nvfp4"), **PER_TOKEN)


@each_format
@pytest.mark.parametrize("tokens", [2, 100])
def test_a_token_with_a_huge_activation_stays_finite_and_alone(device, format, tokens):
    layer = quantized(random_layer(tokens, 6, 2, 256, 256, device), format)
    before = ragtile.moe(**layer, **PER_TOKEN)
    layer["hidden"][0, 77] = 1e9
    result = ragtile.moe(**layer, **PER_TOKEN)
    assert_rows_close(result[:1], exact_moe(**layer)[:1], 0.15)
    assert raw(result[1:]) == raw(before[1:])


def test_a_shared_expert_that_follows_only_in_part_has_no_gradients(device):
    layer = quantized(random_layer(4, 3, 2, 128, 128, device), "nvfp4")
    layer["hidden"].requires_grad_()
    other = ragtile.quantize(torch.randn(128, 128, device=device), "fp8_128x128")
    with pytest.raises(ValueError, match="shared is in nvfp4 and fp8_128x128"):
        ragtile.moe(**layer, **PER_TOKEN, shared=(layer["gate_up"][0], other))


def test_one_token_needs_no_leading_dimension(device):
    layer = quantized(random_layer(1, 3, 2, 256, 128, device), "nvfp4")
    options = PER_TOKEN | {"shared": (layer["gate_up"][0], layer["down"][0])}
    expected, lone = ragtile.moe(**layer, **options)[0], only_tokens(layer, 0)
    hidden, out = lone["hidden"], torch.empty_like(expected)
    for change in ({}, {"hidden": quantized_rows(hidden)}, {"out": out}):
        assert ragtile.moe(**lone | change, **options).equal(expected)
    ragtile.moe(**lone | {"hidden": hidden.requires_grad_()}, **options).sum().backward()
    assert hidden.grad.shape == hidden.shape
