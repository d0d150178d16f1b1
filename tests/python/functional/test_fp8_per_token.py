"""4-bit weights by FP8 rows that have one scale each: the quantizer and the products."""

import pytest
import ragtile
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from operands import FP8, assert_rows_close, assert_rows_equal, offsets
from per_token import FORMATS, LAYOUTS, PER_TOKEN, quantized_rows, rounded_rows, rounded_weights
from ragtile._bench.harness.candidate import row_errors
from reference import FLOATS, raw

each_format = pytest.mark.parametrize("format", FORMATS)
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


def random_rows(*shape, device):
    return (torch.randn(shape) * 2 ** (8 * torch.rand(*shape[:-1], 1))).to(device)


def random_weights(*shape, device, binades=4, **layout):
    """Their scales lie around 2^-2, so the sums of most rows are rescaled on the way."""
    *leading, k = shape
    sizes = 2 ** (binades * (torch.rand(*leading, -(-k // 32)) - 0.75))
    w = torch.randn(shape) * sizes.repeat_interleave(32, -1)[..., :k]
    return ragtile.quantize(w, **layout).to(device)


def exact(x, b, sizes, bias=None):
    rows, weights = rounded_rows(x), rounded_weights(b)
    result = rows.new_zeros(len(rows), b.shape[1])
    for group, span in enumerate(reference.spans(sizes)):
        result[span] = rows[span] @ weights[group].T
        result[span] += 0 if bias is None else bias[group].cpu().double()
    return result


def in_both_kernels(x, b):
    """A GPU takes a dense product of few rows to one kernel, and any grouped one to another."""
    a, options = quantized_rows(x), {"out_dtype": torch.float32}
    grouped = ragtile.grouped_gemm(a, b, offsets([len(x)], x.device), **options)
    dense = torch.cat([ragtile.gemm(quantized_rows(few), b[0], **options) for few in x.split(16)])
    torch.testing.assert_close(dense, grouped, rtol=0, atol=0, equal_nan=True)
    return grouped.cpu().double()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "shape", [(5, 1), (3, 2, 129), (700,), (9, 1025), (3, 8200), (0, 9), (4, 0)]
)
@pytest.mark.parametrize("kind", ["normal", "wide", "sparse"])
def test_the_quantizer_follows_its_definition(device, kind, shape, dtype):
    x = reference.random_values(kind, shape, dtype).nan_to_num().to(device)
    for q in (quantized_rows(x), quantized_rows(x.repeat_interleave(2, -1)[..., ::2])):
        assert (q.format, q.scales.shape) == ("fp8_1x128", (*shape[:-1], min(shape[-1], 1)))
        assert torch.equal(q.data.cpu().double() * q.scales.cpu().double(), rounded_rows(x))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(device, value):
    x = random_rows(3, 9000, device=device)
    x[1, 8999] = value
    q = quantized_rows(x)
    assert q.scales.isnan().flatten().tolist() == [False, True, False]
    assert not q.data[1].view(torch.uint8).any()


@each_layout
def test_the_weights_are_rounded_as_defined(device, layout):
    """An identity matrix reads them back. Blocks of one row are up to 2^24 apart."""
    b = random_weights(1, 70, 416, device=device, binades=24, **layout)
    found = in_both_kernels(448 * torch.eye(416, device=device), b).T / 448
    torch.testing.assert_close(found, rounded_weights(b)[0], rtol=2**-22, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_int4_scales_may_have_any_type_and_sign(device, dtype):
    b = random_weights(1, 64, 256, device=device, format="int4_g32", symmetric=False)
    scales = b.scales * (torch.rand(b.scales.shape, device=device) - 0.5)
    b = ragtile.Quantized(b.data, scales.to(dtype), b.format, zero_points=b.zero_points)
    found = in_both_kernels(448 * torch.eye(256, device=device), b).T / 448
    assert_rows_equal(found, rounded_weights(b)[0])


def test_trained_mxfp4_weights_stay_exact(device):
    b = random_weights(1, 64, 512, device=device, binades=6, format="mxfp4")
    assert_rows_equal(rounded_weights(b), ragtile.dequantize(b, torch.float32))


@each_format
def test_every_group_size_to_300(device, format):
    sizes = torch.randperm(301).tolist()
    x = random_rows(sum(sizes), 160, device=device)
    b = random_weights(301, 64, 160, device=device, format=format)
    result = ragtile.grouped_gemm(quantized_rows(x), b, offsets(sizes, device))
    assert_rows_close(result, exact(x, b, sizes))


@each_layout
@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(0, 150), min_size=1, max_size=4),
    n=st.sampled_from([64, 131, 256, 392]),
    k=st.sampled_from([0, 48, 129, 256, 704, 1185]),
    bias_dtype=st.sampled_from([None, *FLOATS]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_any_shape_and_layout(device, layout, sizes, n, k, bias_dtype, dtype):
    b = random_weights(len(sizes), n, k, device=device, **layout)
    bias = bias_dtype and torch.randn(len(sizes), n).to(device, bias_dtype)
    options = {"bias": bias, "out_dtype": dtype}
    x = random_rows(sum(sizes), k, device=device)
    offs = offsets(sizes, device)
    result = ragtile.grouped_gemm(quantized_rows(x), b, offs, **options)
    if (layout["format"], k) != ("mxfp4", 48):  # One k block is multiplied as fp8_1x128.
        same = ragtile.grouped_linear(x, b, offs, bias=bias, **PER_TOKEN)
        assert_rows_equal(same.to(dtype), result)
    assert_rows_close(result, exact(x, b, sizes, bias))

    x = random_rows(len(sizes), max(sizes), k, device=device)
    counts = torch.tensor(sizes, dtype=torch.int32, device=device)
    result = ragtile.masked_grouped_gemm(quantized_rows(x), b, counts, **options)
    expected = exact(x.flatten(0, 1), b, [max(sizes)] * len(sizes), bias).view(result.shape)
    is_valid = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
    assert_rows_close(result, expected * is_valid[..., None])


@each_format
def test_a_long_sum_stays_accurate(device, format):
    b = random_weights(1, 64, 14336, device=device, format=format)
    x = random_rows(20, 14336, device=device)
    assert_rows_close(in_both_kernels(x, b), exact(x, b, [20]))


@each_format
@pytest.mark.parametrize(
    ("k", "weight_mean", "bound"), [(14336, 0, 0.005), (2048, 1, 0.02), (14336, 1, 0.15)]
)
def test_the_error_where_operands_have_a_mean(device, format, k, weight_mean, bound):
    """Hopper truncates its sums, which shows where most terms have one sign."""
    b = ragtile.quantize((torch.randn(1, 64, k) + weight_mean) / 50, format).to(device)
    x = (torch.randn(20, k) + 1).to(device)
    worst = row_errors(in_both_kernels(x, b), exact(x, b, [20])).max()
    print(f"The worst row is {worst:.2%} off.")
    assert worst < bound


@each_format
def test_a_row_has_the_same_bits_in_every_dense_batch(device, format):
    b = random_weights(72, 672, device=device, format=format)
    x = random_rows(300, 672, device=device)
    whole = ragtile.linear(x, b, **PER_TOKEN)
    assert raw(whole) == raw(ragtile.gemm(quantized_rows(x), b, out_dtype=torch.float32))
    for count in (1, 8, 9, 16, 17, 33, 65, 129):
        assert_rows_equal(ragtile.linear(x[:count], b, **PER_TOKEN), whole[:count])


def test_a_norm_may_come_first(device):
    b = random_weights(72, 512, device=device, format="nvfp4")
    x, residual = random_rows(2, 5, 512, device=device).bfloat16()
    norm = ragtile.Norm(x[0].sin(), 1e-6, residual)
    _, _, rows, total = ragtile.norm_route(x, norm, x[:4], 2, **PER_TOKEN)
    result = ragtile.norm_linear(x, norm, b, **PER_TOKEN)
    assert list(map(raw, result)) == [raw(ragtile.linear(rows, b, **PER_TOKEN)), raw(total)]


@each_format
@pytest.mark.parametrize("column", [0, 300, 511])
def test_a_huge_activation_or_block_stays_finite(device, format, column):
    x, w = torch.randn(16, 512), torch.randn(1, 64, 512) / 32
    x[3, column] = 1e30
    w[0, 5, column] = 1e3 if format == "nvfp4" else 1e8  # The matrix shares a global scale.
    w[0, 6, 128:] = w[0, 7, :384] = 0
    b = ragtile.quantize(w.to(device), format)
    result, expected = in_both_kernels(x.to(device), b), exact(x, b, [16])
    others = torch.arange(64) != 5
    assert_rows_close(result[:, others], expected[:, others])
    assert_rows_close(result[:, 5], expected[:, 5])


def test_int4_beside_a_huge_group_moves_by_a_64th_of_its_scale(device):
    w = torch.randn(1, 64, 128) * 0.005
    w[..., 0] = torch.logspace(-1, 4, 64)
    b = ragtile.quantize(w.to(device), "int4_g32")
    found = in_both_kernels(448 * torch.eye(128, device=device), b).T / 448
    stored = ragtile.dequantize(b, torch.float32)[0].cpu()
    greatest = b.scales[0].cpu().float().abs().amax(1, keepdim=True)
    assert ((found - stored).abs() <= torch.maximum(stored.abs() / 16, greatest / 64)).all()


@pytest.mark.parametrize("format", ["mxfp4", "int4_g32", "int4_g128"])
@pytest.mark.parametrize("exponents", [(-100, -100, -100), (100, -100, 90), (-90, 100, -20)])
def test_k_blocks_may_have_any_size(device, format, exponents):
    sizes = 2.0 ** torch.tensor(exponents).repeat_interleave(128)
    b = ragtile.quantize((torch.randn(1, 64, 384) * sizes).to(device), format)
    x = torch.randn(16, 384, device=device)
    assert_rows_close(in_both_kernels(x, b), exact(x, b, [16]))


@each_format
@pytest.mark.parametrize("column", [0, 200, 383])
def test_a_nan_scale_spoils_only_its_column(device, format, column):
    w = torch.randn(1, 64, 384)
    w[0, 9, column] = torch.nan
    result = in_both_kernels(torch.randn(3, 384).to(device), ragtile.quantize(w.to(device), format))
    assert torch.equal(result.isnan(), (torch.arange(64) == 9).expand(3, -1))


def test_a_negative_nvfp4_scale_gives_nan(device):
    b = random_weights(1, 64, 256, device=device, format="nvfp4")
    b.scales[0, 9, 3] = torch.tensor(-1).to(FP8)
    result = in_both_kernels(torch.randn(3, 256, device=device), b)
    assert torch.equal(result.isnan(), (torch.arange(64) == 9).expand(3, -1))


def test_other_operands_are_refused(device):
    x = torch.randn(4, 256, device=device)
    with pytest.raises(ValueError, match="in nvfp4 it must be bfloat16 or fp8_per_token"):
        ragtile.gemm(ragtile.quantize(x, "fp8_1x128"), ragtile.quantize(x, "nvfp4"))
    only = "has format fp8_128x128; only weights in mxfp4 or nvfp4 or int4_g32"
    with pytest.raises(ValueError, match=only):
        ragtile.linear(x, ragtile.quantize(x, "fp8_128x128"), **PER_TOKEN)
    with pytest.raises(ValueError, match=only):
        ragtile.grouped_linear(x, x[None], offsets([4], device), **PER_TOKEN)
    with pytest.raises(ValueError, match="fp8_per_token has no such option"):
        ragtile.quantize(x, "fp8_per_token", pow2_scales=True)
    with pytest.raises(ValueError, match="rows with one scale each are not padded"):
        ragtile.quantize_into(quantized_rows(x), x[:3])
    assert ragtile.supports("fp8_per_token", "int4_g64", device)
    assert not ragtile.supports("fp8_per_token", "mxfp8", device)
