"""BF16 rows by MXFP8, MXFP4 and NVFP4 weights."""

import numpy as np
import pytest
import ragtile
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import exact_moe, quantized, random_layer
from operands import assert_rows_close, assert_rows_equal, offsets
from reference import FLOATS, raw
from rounded_layer import TOLERANCE, rounded_moe

FORMATS = ["mxfp8", "mxfp4", "nvfp4"]
each_format = pytest.mark.parametrize("format", FORMATS)


def operands(sizes, n, k, device, spare=0):
    """Each block of the weights has a size of its own, so that a misplaced scale shows."""
    a = torch.randn(sum(sizes) + spare, k).to(device, torch.bfloat16)
    sizes_of_blocks = 2 ** (3 * torch.rand(len(sizes), n, -(-k // 16)))
    w = torch.randn(len(sizes), n, k) * sizes_of_blocks.repeat_interleave(16, -1)[..., :k]
    return a, w.to(device), offsets(sizes, device)


def exact(a, w, format, sizes, bias=None):
    result = torch.zeros(len(a), w.shape[1], dtype=torch.float64)
    for group, span in enumerate(reference.spans(sizes)):
        result[span] = a[span].cpu().double() @ reference.rounded(w[group], format).T
        result[span] += 0 if bias is None else bias[group].cpu().double()
    return result


@each_format
def test_every_group_size_to_300(device, format):
    sizes = torch.randperm(301).tolist()
    a, w, offs = operands(sizes, 64, 96, device)
    result = ragtile.grouped_gemm(a, ragtile.quantize(w, format), offs)
    assert_rows_close(result, exact(a, w, format, sizes))


@settings(max_examples=40)
@given(
    format=st.sampled_from(FORMATS),
    sizes=st.lists(st.integers(0, 150), min_size=1, max_size=4),
    spare=st.integers(0, 9),
    n=st.sampled_from([64, 131, 256, 392]),
    k=st.sampled_from([0, 1, 48, 129, 256, 704]),
    scale_layout=st.sampled_from(["row_major", "swizzled"]),
    nibble_order=st.sampled_from(["low_first", "high_first"]),
    bias_dtype=st.sampled_from([None, *FLOATS]),
    dtype=st.sampled_from(FLOATS),
)
def test_any_shape_and_layout(
    device, format, sizes, spare, n, k, scale_layout, nibble_order, bias_dtype, dtype
):
    a, w, offs = operands(sizes, n, k, device, spare)
    a[len(a) - spare :] = torch.nan
    nibble_order = nibble_order if reference.is_fp4(format) else "low_first"
    b = ragtile.quantize(w, format, scale_layout=scale_layout, nibble_order=nibble_order)
    bias = bias_dtype and torch.randn(len(sizes), n).to(device, bias_dtype)
    guarded = torch.full((len(a) + 2, n), torch.nan, device=device, dtype=dtype)
    ragtile.grouped_gemm(a, b, offs, bias=bias, out=guarded[1:-1])
    assert_rows_close(guarded[1:-1], exact(a, w, format, sizes, bias))
    assert guarded[[0, -1]].isnan().all()


@each_format
def test_every_code_decodes_exactly_with_every_scale(device, format):
    fp4, block = reference.is_fp4(format), reference.BLOCKS[format][1]
    codes = np.resize(np.arange(16) if fp4 else np.r_[0:127, 128:255], 256).astype(np.uint8)
    if format == "nvfp4":
        scales = np.r_[0:127, 128:255].astype(np.uint8)
        effective_scales = reference.decode(scales, reference.E4M3)
    else:
        # Where all results are normal numbers.
        scales = np.arange(*((2, 253) if fp4 else (10, 246)), dtype=np.uint8)
        effective_scales = reference.E8M0[scales]
    data = np.tile(codes, (len(scales), 1))
    like = ragtile.quantize(torch.zeros(1, 1), format)
    b = ragtile.Quantized(
        torch.from_numpy(reference.pack(data, "low_first") if fp4 else data).view(like.data.dtype),
        torch.from_numpy(scales).view(like.scales.dtype)[:, None].expand(-1, 256 // block),
        format,
        global_scale=1.0 if format == "nvfp4" else None,
    )
    identity = torch.eye(256, device=device, dtype=torch.bfloat16)
    values = reference.decode(codes, reference.E2M1 if fp4 else reference.E4M3)
    result = ragtile.gemm(identity, b.to(device), out_dtype=torch.float32)
    assert_rows_equal(result, torch.from_numpy(np.outer(values, effective_scales)))


@pytest.mark.parametrize("scale", [0, 1, 253])
def test_mxfp4_zeros_stay_zero_with_extreme_scales(device, scale):
    b = ragtile.quantize(torch.zeros(8, 64, device=device), "mxfp4")
    b.scales.view(torch.uint8).fill_(scale)
    a = torch.full((3, 64), 2.0**100, device=device, dtype=torch.bfloat16)
    assert not ragtile.gemm(a, b, out_dtype=torch.float32).any()


@each_format
def test_a_nan_block_poisons_only_its_column(device, format):
    a, w, offs = operands([5], 70, 100, device)
    w[0, 3, 40] = torch.nan
    result = ragtile.grouped_gemm(a, ragtile.quantize(w, format), offs)
    assert result.isnan().sum(0).tolist() == [5 * (column == 3) for column in range(70)]


@each_format
def test_a_row_s_bits_do_not_depend_on_its_batch(device, format):
    a, w, _ = operands([300], 136, 320, device)
    b = ragtile.quantize(w[0], format)
    whole = ragtile.gemm(a, b, out_dtype=torch.float32)
    for rows in (1, 17, 33, 65, 129):
        assert raw(ragtile.gemm(a[-rows:], b, out_dtype=torch.float32)) == raw(whole[-rows:])


def test_masked_strided_and_compiled_calls_agree(device):
    a, w, offs = operands([20, 20], 72, 100, device)
    b = ragtile.quantize(w, "nvfp4")
    expected = ragtile.grouped_gemm(a, b, offs)
    foreign = ragtile.Quantized(b.data.contiguous(), b.scales, "nvfp4", global_scale=b.global_scale)
    assert raw(ragtile.grouped_gemm(a.T.contiguous().T, foreign, offs)) == raw(expected)
    torch.compiler.reset()
    assert raw(torch.compile(ragtile.grouped_gemm, fullgraph=True)(a, b, offs)) == raw(expected)
    expected[7:20] = 0
    counts = torch.tensor([7, 20], dtype=torch.int32, device=device)
    assert raw(ragtile.masked_grouped_gemm(a.view(2, 20, 100), b, counts)) == raw(expected)


def test_bad_offsets_are_loud(device):
    a, w, offs = operands([5, 5], 64, 64, device)
    arguments = (a, ragtile.quantize(w, "mxfp4"), offs.flip(0))
    with pytest.raises(ValueError, match=r"offs\[1\] is 5"):
        ragtile.grouped_gemm(*arguments, validate=True)
    assert device.type == "cpu" or ragtile.grouped_gemm(*arguments).isnan().all()


@each_format
def test_moe(device, format):
    layer = quantized(random_layer(70, 4, 2, 200, 131, device, biases=True), format)
    assert_rows_close(ragtile.moe(**layer), rounded_moe(**layer), TOLERANCE)
    assert_rows_close(ragtile.moe(**layer), exact_moe(**layer), 0.01)


@pytest.mark.parametrize("name", ["gate_up", "down"])
def test_moe_with_one_weight_in_fp8(device, name):
    plain = random_layer(70, 4, 2, 256, 256, device)
    layer = quantized(plain, "nvfp4") | {name: quantized(plain)[name]}
    assert_rows_close(ragtile.moe(**layer), rounded_moe(**layer), TOLERANCE)


def test_the_expert_layer_of_gpt_oss(device):
    layer = quantized(random_layer(5, 2, 2, 2880, 2880, device, biases=True), "mxfp4")
    layer["hidden"] *= 4  # so that the clamp acts
    gating = {"activation": "quick_gelu", "clamp": 7, "up_offset": 1, "interleaved": True}
    assert_rows_close(ragtile.moe(**layer, **gating), exact_moe(**layer, **gating), 0.01)


@pytest.mark.parametrize(
    ("a", "error", "message"),
    [
        (torch.ones(4, 32), TypeError, "a is torch.float32; it must be torch.bfloat16"),
        (torch.ones(4, 31).bfloat16(), ValueError, "K, must be equal"),
        (torch.ones(32).bfloat16(), ValueError, r"a has shape \[32\]"),
        (torch.ones(4, 32).bfloat16().requires_grad_(), ValueError, "a requires a gradient"),
        (ragtile.quantize(torch.ones(4, 32), "mxfp4"), ValueError, "must be bfloat16 or fp8_1x128"),
    ],
)
def test_errors_name_the_argument(a, error, message):
    with pytest.raises(error, match=message):
        ragtile.gemm(a, ragtile.quantize(torch.ones(8, 32), "mxfp4"))
