"""FP8 rows by MXFP4 weights, and by FP8 weights with a scale for each block, row or matrix."""

import numpy as np
import pytest
import ragtile
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import (
    FP8_ACTIVATIONS,
    FP8_ROW_LAYOUTS,
    exact_moe,
    quantized,
    quantized_weight,
    random_layer,
)
from operands import FP8, assert_rows_close, assert_rows_equal, blocks, offsets
from reference import FLOATS, raw
from rounded_layer import TOLERANCE, rounded_moe

each_format = pytest.mark.parametrize("format", ["fp8_1x128", "per_channel", "per_tensor", "mxfp4"])
each_layout = pytest.mark.parametrize("layout", FP8_ROW_LAYOUTS, ids=str)
GPT_OSS = {"activation": "quick_gelu", "clamp": 7, "up_offset": 1, "interleaved": True}


def random_rows(*shape, device):
    sizes = 2 ** (3 * torch.rand(*shape[:-1], blocks(shape[-1])))
    x = torch.randn(shape) * sizes.repeat_interleave(128, -1)[..., : shape[-1]]
    return ragtile.quantize(x.to(device), "fp8_1x128")


def random_weights(groups, n, k, device, **layout):
    """With their values. Matrices, rows and blocks differ in size, so a misplaced scale shows."""
    exponents = 3 * torch.rand(groups, n, -(-k // 32)) + torch.rand(groups, n, 1)
    sizes = 2 ** (exponents + torch.rand(groups, 1, 1))
    w = torch.randn(groups, n, k) * sizes.repeat_interleave(32, -1)[..., :k]
    b = quantized_weight(w, **layout)
    if b.format == "mxfp4":
        return b.to(device), torch.stack([reference.rounded(matrix, "mxfp4") for matrix in w])
    return b.to(device), reference.block_fp8_values(b)


def exact(a, weights, sizes, bias=None):
    rows = reference.block_fp8_values(a.to("cpu"))
    result = rows.new_zeros(len(rows), weights.shape[1])
    for group, span in enumerate(reference.spans(sizes)):
        result[span] = rows[span] @ weights[group].T
        result[span] += 0 if bias is None else bias[group].cpu().double()
    return result


def assert_masked_is_close(result, a, weights, sizes, bias=None):
    expected = reference.block_fp8_values(a.to("cpu")) @ weights.mT
    expected += 0 if bias is None else bias[:, None].cpu().double()
    is_valid = torch.arange(a.shape[1]) < torch.tensor(sizes)[:, None]
    assert_rows_close(result, expected * is_valid[..., None])


def counts(sizes, device):
    return torch.tensor(sizes, dtype=torch.int32, device=device)


def mxfp4(codes, scales, scale_layout="row_major", nibble_order="low_first"):
    data = torch.from_numpy(reference.pack(codes, nibble_order))
    stored = reference.swizzle(scales) if scale_layout == "swizzled" else scales
    layout = {"scale_layout": scale_layout, "nibble_order": nibble_order, "shape": codes.shape}
    stored = torch.from_numpy(stored).view(torch.float8_e8m0fnu)
    return ragtile.Quantized(data, stored, "mxfp4", **layout)


@each_format
def test_every_group_size_to_300(device, format):
    sizes = torch.randperm(301).tolist()
    a = random_rows(sum(sizes), 160, device=device)
    b, values = random_weights(301, 64, 160, device, format=format)
    result = ragtile.grouped_gemm(a, b, offsets(sizes, device))
    assert_rows_close(result, exact(a, values, sizes))


@each_format
def test_every_count_to_300(device, format):
    sizes = torch.randperm(301).tolist()
    a = random_rows(301, 300, 48, device=device)
    b, values = random_weights(301, 64, 48, device, format=format)
    result = ragtile.masked_grouped_gemm(a, b, counts(sizes, device))
    assert_masked_is_close(result, a, values, sizes)


@each_format
def test_every_row_count_of_gemm_to_300(device, format):
    a = random_rows(300, 288, device=device)
    b, values = random_weights(1, 72, 288, device, format=format)
    whole = ragtile.gemm(a, b[0])
    assert_rows_close(whole, exact(a, values, [300]))
    for count in range(300):
        rows = ragtile.Quantized(a.data[:count], a.scales[:count], a.format)
        assert_rows_equal(ragtile.gemm(rows, b[0]), whole[:count])


@each_layout
@settings(max_examples=20)
@given(
    sizes=st.lists(st.integers(0, 150), min_size=1, max_size=4),
    spare=st.integers(0, 9),
    n=st.sampled_from([64, 131, 256, 392]),
    k=st.sampled_from([0, 1, 48, 129, 256, 704, 1185]),
    bias_dtype=st.sampled_from([None, *FLOATS]),
    dtype=st.sampled_from(FLOATS),
)
def test_any_shape_and_layout(device, layout, sizes, spare, n, k, bias_dtype, dtype):
    b, values = random_weights(len(sizes), n, k, device, **layout)
    bias = bias_dtype and torch.randn(len(sizes), n).to(device, bias_dtype)
    a = random_rows(sum(sizes) + spare, k, device=device)
    a.scales[sum(sizes) :] = torch.nan
    guarded = torch.full((a.shape[0] + 2, n), torch.nan, device=device, dtype=dtype)
    ragtile.grouped_gemm(a, b, offsets(sizes, device), bias=bias, out=guarded[1:-1])
    assert_rows_close(guarded[1:-1], exact(a, values, sizes, bias))
    assert guarded[[0, -1]].isnan().all()

    a = random_rows(len(sizes), max(sizes) + spare, k, device=device)
    result = ragtile.masked_grouped_gemm(a, b, counts(sizes, device), bias=bias, out_dtype=dtype)
    assert_masked_is_close(result, a, values, sizes, bias)

    result = ragtile.gemm(a[0], b[0], bias=None if bias is None else bias[0], out_dtype=dtype)
    assert_rows_close(result, exact(a[0], values, [a.shape[1]], bias))


@each_format
@pytest.mark.parametrize("sizes", [[3], [0, 70, 1, 257]], ids=str)
def test_small_integers_are_exact(device, format, sizes):
    groups, n, k = len(sizes), 136, 416

    def fp8(shape, scale_shape):
        scales = 2.0 ** torch.randint(-2, 2, scale_shape)
        return ragtile.Quantized(torch.randint(-3, 4, shape).to(FP8), scales, "fp8_1x128")

    a = fp8((sum(sizes), k), (sum(sizes), blocks(k)))
    if format == "mxfp4":
        codes = torch.randint(16, (groups, n, k)).byte().numpy()
        scales = torch.randint(126, 129, (groups, n, k // 32)).byte().numpy()
        b = ragtile.stack(map(mxfp4, codes, scales))
        values = reference.decode(codes, reference.E2M1) * reference.E8M0[scales].repeat(32, -1)
        values = torch.from_numpy(values)
    else:
        shapes = {"fp8_1x128": (n, blocks(k)), "per_channel": (n, 1), "per_tensor": (1, 1)}
        b = fp8((groups, n, k), (groups, *shapes[format]))
        values = reference.block_fp8_values(b)
    a, b, offs = a.to(device), b.to(device), offsets(sizes, device)
    result = ragtile.grouped_gemm(a, b, offs, out_dtype=torch.float32)
    assert_rows_equal(result, exact(a, values, sizes))


def multiplied_values(b, row_scale, device, rows_at_once):
    """Reads the weights back through an identity matrix, whose scale keeps the results normal."""
    identity = torch.eye(b.shape[1]).to(FP8).view(-1, rows_at_once, b.shape[1])
    scales = torch.full((*identity.shape[:2], blocks(b.shape[1])), row_scale)
    batches, b = ragtile.Quantized(identity, scales, "fp8_1x128").to(device), b.to(device)
    result = torch.cat([ragtile.gemm(a, b, out_dtype=torch.float32) for a in batches])
    return result.T.cpu().double() / row_scale


@pytest.mark.parametrize("rows_at_once", [8, 512])
@pytest.mark.parametrize(
    ("greatest", "row_scale", "layout"),
    [
        (127, 1.0, {}),
        (127, 1.0, {"scale_layout": "swizzled", "nibble_order": "high_first"}),
        (254, 2.0**-100, {}),
        (20, 2.0**100, {}),
        (3, 2.0**100, {}),
        (0, 2.0**100, {}),
    ],
    ids=str,
)
def test_mxfp4_blocks_below_their_greatest(device, rows_at_once, greatest, row_scale, layout):
    """Row r's blocks are `drops[r]` binades below one of each four, which takes every place."""
    drops = np.minimum([*range(40), 64, 127, 128, 254], greatest)
    scales = (greatest - drops[:, None] * (1 - np.eye(4, dtype=int).flatten())).astype(np.uint8)
    codes = np.resize(np.arange(16, dtype=np.uint8), (len(drops), 512))
    found = multiplied_values(mxfp4(codes, scales, **layout), row_scale, device, rows_at_once)
    assert_rows_equal(found, torch.from_numpy(reference.mxfp4_as_fp8(codes, scales)))

    stored = reference.decode(codes, reference.E2M1) * reference.E8M0[scales].repeat(32, -1)
    errors, below = np.abs(found.numpy() - stored), (greatest - scales).repeat(32, -1)
    assert not errors[below <= 14].any()
    assert errors.max() <= 2.0 ** (greatest - 127 - 16)
    assert not found.numpy()[below >= 19].any()


@pytest.mark.parametrize("rows_at_once", [8, 424])
@pytest.mark.parametrize("layout", [{}, {"scale_layout": "swizzled", "nibble_order": "high_first"}])
def test_another_writer_s_blocks_of_zeros_hide_no_neighbour(device, rows_at_once, layout):
    """They have the scale 1, and their codes may be negative zeros. The last block is short."""
    is_zero = np.random.default_rng(0).random((300, 27)) < 0.3
    codes = torch.randint(1, 8, (300, 848)).byte().numpy()
    codes[is_zero.repeat(32, -1)[:, :848]] = 0
    codes[:, ::3] |= 8
    scales = np.where(is_zero, 127, torch.randint(100, 108, (300, 27)).numpy()).astype(np.uint8)
    expected = (
        reference.decode(codes, reference.E2M1) * reference.E8M0[scales].repeat(32, -1)[:, :848]
    )
    found = multiplied_values(mxfp4(codes, scales, **layout), 1.0, device, rows_at_once)
    assert_rows_equal(found, torch.from_numpy(expected))


@pytest.mark.parametrize("tokens", [2, 200])
def test_a_layer_is_the_same_whatever_scale_its_blocks_of_zeros_have(device, tokens):
    layer = random_layer(tokens, 3, 2, 256, 160, device, torch.float32)
    for name in ("gate_up", "down"):
        layer[name] = layer[name] * 2.0**-16
        layer[name].unflatten(-1, (-1, 32))[:, ::3, 1::2] = 0
    layer = quantized(layer | {"hidden": layer["hidden"] * 2.0**16}, "mxfp4")
    expected = ragtile.moe(**layer, **FP8_ACTIVATIONS)
    for name in ("gate_up", "down"):
        layer[name].scales.view(torch.uint8)[:, ::3, 1::2] = 127
    assert raw(ragtile.moe(**layer, **FP8_ACTIVATIONS)) == raw(expected)


@pytest.mark.parametrize("k", [32, 70, 160])
@pytest.mark.parametrize("scale_layout", ["row_major", "swizzled"])
def test_a_row_s_last_blocks_have_only_their_own_exponents(device, k, scale_layout):
    """Neighbouring rows differ by far more than 14 binades."""
    scales = np.resize(np.array([[100], [150]], np.uint8), (66, 1)).repeat(-(-k // 32), 1)
    codes = torch.randint(16, (66, k)).byte().numpy()
    expected = reference.decode(codes, reference.E2M1) * reference.E8M0[scales[:, :1]]
    found = multiplied_values(mxfp4(codes, scales, scale_layout), 1.0, device, k)
    assert_rows_equal(found, torch.from_numpy(expected))


@pytest.mark.parametrize("format", ["fp8_1x128", "per_channel", "mxfp4"])
@pytest.mark.parametrize("rows", [5, 200])
def test_a_nan_scale_poisons_only_its_column(device, format, rows):
    b = random_weights(1, 70, 300, device, format=format)[0][0]
    if format == "mxfp4":
        b.scales.view(torch.uint8)[3, 5] = 255
    else:
        b.scales[3, -1] = torch.nan
    result = ragtile.gemm(random_rows(rows, 300, device=device), b)
    assert result.isnan().sum(0).tolist() == [rows * (column == 3) for column in range(70)]


@pytest.mark.parametrize("format", ["per_channel", "per_tensor"])
def test_expanded_and_strided_scales_give_the_bits_of_compact_ones(device, format):
    a, offs = random_rows(150, 300, device=device), offsets([3, 147], device)
    b, _ = random_weights(2, 72, 300, device, format=format)
    expected = ragtile.grouped_gemm(a, b, offs, out_dtype=torch.float32)
    for scales in (b.scales.expand(2, 72, 3), b.scales.repeat(1, 1, 5)[..., 2:3]):
        same = ragtile.Quantized(b.data, scales, b.format)
        assert raw(ragtile.grouped_gemm(a, same, offs, out_dtype=torch.float32)) == raw(expected)


@pytest.mark.parametrize("rows_format", ["per_channel", "per_tensor"])
@pytest.mark.parametrize("format", ["fp8_128x128", "per_channel", "mxfp4"])
def test_the_rows_may_share_scales_too(device, rows_format, format):
    a, _ = random_weights(2, 150, 300, device, format=rows_format)
    b, values = random_weights(2, 72, 300, device, format=format)
    result = ragtile.masked_grouped_gemm(a, b, counts([7, 150], device))
    assert_masked_is_close(result, a, values, [7, 150])
    result = ragtile.grouped_gemm(a[0], b, offsets([7, 143], device))
    assert_rows_close(result, exact(a[0], values, [7, 143]))


@each_layout
@pytest.mark.parametrize("tokens", [5, 70])
@pytest.mark.parametrize(("h", "i", "gating"), [(200, 131, {}), (256, 128, {}), (288, 96, GPT_OSS)])
def test_moe(device, layout, tokens, h, i, gating):
    layer = quantized(random_layer(tokens, 4, 2, h, i, device, biases=True), **layout)
    result = ragtile.moe(**layer, **gating, **FP8_ACTIVATIONS)
    assert_rows_close(result, rounded_moe(**layer, **gating, **FP8_ACTIVATIONS), TOLERANCE)
    is_default = layout["format"] != "mxfp4"
    assert (raw(ragtile.moe(**layer, **gating)) == raw(result)) == is_default


def test_the_expert_layer_of_gpt_oss(device):
    layer = quantized(random_layer(40, 2, 2, 2880, 2880, device, biases=True), "mxfp4")
    layer["hidden"] *= 4  # so that the clamp acts
    result = ragtile.moe(**layer, **GPT_OSS, **FP8_ACTIVATIONS)
    assert_rows_close(result, exact_moe(**layer, **GPT_OSS), 0.06)


def test_moe_keeps_its_activation_format_when_compiled_and_with_leading_dimensions(device):
    layer = quantized(random_layer(12, 4, 2, 256, 128, device), "mxfp4")
    expected = ragtile.moe(**layer, **FP8_ACTIVATIONS)
    torch.compiler.reset()
    compiled = torch.compile(ragtile.moe, fullgraph=True)
    assert raw(compiled(**layer, **FP8_ACTIVATIONS)) == raw(expected)
    assert raw(compiled(**layer)) == raw(ragtile.moe(**layer))
    batched = {n: layer[n].unflatten(0, (3, 4)) for n in ("hidden", "topk_ids", "topk_weights")}
    assert raw(ragtile.moe(**layer | batched, **FP8_ACTIVATIONS)) == raw(expected)


def test_naming_the_activations_that_plain_and_cached_weights_take_changes_nothing(device):
    layer = random_layer(12, 4, 2, 256, 128, device)
    expected = ragtile.moe(**layer)
    cached = {name: ragtile.WeightCache(layer[name]) for name in ("gate_up", "down")}
    trained = {"hidden": layer["hidden"].clone().requires_grad_()}
    for change in ({}, cached, trained):
        assert raw(ragtile.moe(**layer | change, **FP8_ACTIVATIONS).detach()) == raw(expected)


@pytest.mark.parametrize("value", ["float16", "mxfp4", "", 1, False, ["fp8_1x128"]], ids=repr)
def test_a_bad_activation_format_is_refused(value):
    layer = random_layer(5, 3, 2, 32, 32, "cpu")
    for weights in (layer, quantized(layer, "mxfp4")):
        with pytest.raises(
            ValueError, match=r"activation_format is .*None or one of 'fp8_1x128', .*'bfloat16'"
        ):
            ragtile.moe(**weights, activation_format=value)


@pytest.mark.parametrize("name", ["gate_up", "down"])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_weights_that_take_no_fp8_rows_are_refused(device, name, format):
    plain = random_layer(5, 3, 2, 32, 32, device)
    layer = quantized(plain, "mxfp4") | {name: ragtile.quantize(plain[name], format)}
    with pytest.raises(ValueError, match=f"but {name} has format {format}; only .*mxfp4"):
        ragtile.moe(**layer, **FP8_ACTIVATIONS)
    weight = ragtile.quantize(torch.randn(8, 256, device=device), format)
    rows = "a plain BF16 tensor" if format == "mxfp8" else "bfloat16 or fp8_per_token"
    with pytest.raises(ValueError, match=f"must be {rows}"):
        ragtile.gemm(random_rows(4, 256, device=device), weight)


def test_supports_and_gemm_agree_on_the_pairs(device):
    assert ragtile.supports("fp8_1x128", "mxfp4", device)
    assert ragtile.supports("fp8_1x128", "fp8_1x128", device)
    assert not ragtile.supports("bfloat16", "fp8_1x128", device)
    b = random_rows(8, 32, device=device)
    with pytest.raises(TypeError, match="a is of type Tensor; it must be a Quantized"):
        ragtile.gemm(torch.ones(4, 32, dtype=torch.bfloat16, device=device), b)
