"""The GEMM's results, on every backend."""

import pytest
import ragtile
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from operands import (
    FP8,
    assert_rows_close,
    assert_rows_equal,
    integers,
    normal,
    offsets,
    ones,
    take_rows,
)


def every_size_at_every_start():
    sizes, start = [], 0
    for size in range(301):
        for remainder in range(4):
            sizes += [(remainder - start) % 4, size]
            start += sum(sizes[-2:])
    return sizes


# On a GPU an even number of multiprocessors works in pairs, and a single one alone.
@pytest.mark.parametrize("max_sms", [None, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_group_size_at_every_start_is_exact(device, dtype, max_sms):
    sizes = every_size_at_every_start()
    a, b, offs = integers(sizes, 264, 144, device)
    result = ragtile.grouped_gemm(a, b, offs, out_dtype=dtype, max_sms=max_sms)
    assert_rows_equal(result, reference.grouped_gemm(a, b, sizes))


def test_every_group_size_at_every_start_has_the_bits_of_a_padded_problem(device):
    sizes = every_size_at_every_start()
    a, b, offs = normal(sizes, 264, 144, device)
    padded_sizes = [-(-size // 128) * 128 for size in sizes]
    live = torch.cat([torch.arange(p) < s for s, p in zip(sizes, padded_sizes, strict=True)])
    padded = take_rows(a, (live.cumsum(0) - 1).to(device))
    expected = ragtile.grouped_gemm(padded, b, offsets(padded_sizes, device))
    assert_rows_equal(ragtile.grouped_gemm(a, b, offs), expected[live.to(device)])


@given(
    sizes=st.lists(st.integers(0, 20) | st.integers(0, 700), max_size=6),
    n=st.integers(1, 700) | st.integers(1, 130).map(lambda n: 8 * n),
    k=st.integers(0, 1300),
    spare=st.integers(0, 200),
    dtype=st.sampled_from(reference.FLOATS),
    bias_dtype=st.none() | st.sampled_from(reference.FLOATS),
    max_sms=st.none() | st.integers(1, 7),
)
def test_any_problem_is_exact_and_stays_inside_out(
    device, sizes, n, k, spare, dtype, bias_dtype, max_sms
):
    a, b, offs = integers(sizes, n, k, device, spare)
    bias = bias_dtype and torch.randint(-99, 99, (len(sizes), n), device=device).to(bias_dtype)
    guarded = torch.full((a.shape[0] + 16, n), torch.nan, dtype=dtype, device=device)
    out = guarded[8:-8]
    assert ragtile.grouped_gemm(a, b, offs, bias=bias, out=out, max_sms=max_sms) is out
    assert_rows_equal(out, reference.grouped_gemm(a, b, sizes, bias))
    assert guarded[:8].isnan().all()
    assert guarded[-8:].isnan().all()


@pytest.mark.parametrize(("n", "k"), [(64, 128), (768, 2048), (2880, 2880)])
def test_random_rows_are_within_the_promised_error(device, n, k):
    sizes = [300, 0, 1, 77]
    a, b, offs = normal(sizes, n, k, device)
    assert_rows_close(ragtile.grouped_gemm(a, b, offs), reference.grouped_gemm(a, b, sizes))


def test_groups_taller_than_a_band_and_more_tiles_than_blocks(device):
    sizes = [4500, 2049, 2241]
    a, b, offs = integers(sizes, 1400, 256, device)
    assert_rows_equal(ragtile.grouped_gemm(a, b, offs), reference.grouped_gemm(a, b, sizes))


def test_thousands_of_groups(device):
    sizes = (torch.randint(0, 4, (5000,)) * (torch.arange(5000) // 100 % 2)).tolist()
    a, b, offs = integers(sizes, 16, 32, device)
    assert_rows_equal(ragtile.grouped_gemm(a, b, offs), reference.grouped_gemm(a, b, sizes))


@pytest.mark.parametrize("zero_tail", [True, False])
def test_spare_rows_are_never_read_and_follow_zero_tail(device, zero_tail):
    a, b, offs = ones([3, 5], 128, 128, device, spare=56)
    a.data.view(torch.uint8)[8:] = 0x7F
    a.scales[8:] = torch.nan
    out = torch.full((64, 128), 7.0, dtype=torch.bfloat16, device=device)
    ragtile.grouped_gemm(a, b, offs, out=out, zero_tail=zero_tail)
    expected = torch.tensor([128] * 3 + [256] * 5 + [0 if zero_tail else 7] * 56)
    assert_rows_equal(out, expected[:, None].expand(64, 128))


@pytest.mark.parametrize(
    ("sizes", "spare"), [([0, 5, 0, 0, 3, 0], 0), ([0, 0], 0), ([0, 0], 64), ([], 0), ([], 5)]
)
def test_empty_groups(device, sizes, spare):
    a, b, offs = ones(sizes, 128, 128, device, spare)
    assert_rows_equal(ragtile.grouped_gemm(a, b, offs), reference.grouped_gemm(a, b, sizes))


def test_no_columns(device):
    assert ragtile.grouped_gemm(*ones([3], 0, 128, device)).shape == (3, 0)


def test_a_boundary_anywhere_inside_a_tile(device):
    for first in range(258):
        sizes = [first, 127, 129, 63]
        expected = 128 * (1 + torch.repeat_interleave(torch.tensor(sizes)))
        result = ragtile.grouped_gemm(*ones(sizes, 128, 128, device))
        assert_rows_equal(result, expected[:, None].expand(-1, 128))


@pytest.mark.parametrize(("n", "k"), [(136, 192), (136, 8), (136, 2880), (1, 192), (100, 192)])
def test_partial_blocks(device, n, k):
    a, b, offs = ones([130], n, k, device)
    b.scales[:, 1:] = 2
    expected = torch.where(torch.arange(n) < 128, k, 2 * k).expand(130, n)
    assert_rows_equal(ragtile.grouped_gemm(a, b, offs), expected)


def test_small_products_are_not_lost_beside_a_large_one(device):
    values = torch.full((1, 16512), 0.25, device=device)
    values[0, :128] = 0
    values[0, 0] = 64
    scales = torch.ones(1, 129, device=device)
    a = ragtile.Quantized(values.to(FP8), scales, "fp8_1x128")
    b = ragtile.Quantized(values.to(FP8), scales, "fp8_128x128")
    assert ragtile.gemm(a, b).item() == 5120


def test_every_code_is_decoded_on_both_sides(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(FP8)[:, None]
    a = ragtile.Quantized(codes, torch.ones(256, 1, device=device), "fp8_1x128")
    b = ragtile.Quantized(codes, torch.ones(2, 1, device=device), "fp8_128x128")
    result = ragtile.gemm(a, b, out_dtype=torch.float32)
    expected = codes.float() * codes.float().T
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_a_row_has_the_same_bits_in_any_batch(device):
    a, b, _ = normal([4096], 520, 1000, device)
    alone = ragtile.gemm(take_rows(a, slice(0, 1)), b, out_dtype=torch.float32)
    for rows in (2, 65, 129, 4096):
        batch = take_rows(a, torch.arange(rows - 1, -1, -1, device=device))
        assert_rows_equal(ragtile.gemm(batch, b, out_dtype=torch.float32)[-1:], alone)


def test_nan_stays_in_its_row(device):
    a, b, offs = normal([70, 70], 128, 256, device)
    expected = ragtile.grouped_gemm(a, b, offs)
    a.scales[69, 1] = torch.nan
    result = ragtile.grouped_gemm(a, b, offs)
    assert result[69].isnan().all()
    others = torch.arange(140, device=device) != 69
    assert_rows_equal(result[others], expected[others])


def test_gemm_is_one_group(device):
    a, b, _ = integers([200], 136, 256, device)
    bias = torch.arange(136.0, device=device)
    matrix = ragtile.Quantized(b.data[0], b.scales[0], b.format)
    result = ragtile.gemm(a, matrix, bias=bias, out_dtype=torch.float32)
    assert_rows_equal(result, reference.grouped_gemm(a, b, [200], bias[None]))


def test_foreign_strides_and_alignment_change_nothing(device):
    sizes = [130, 70]
    a, b, offs = integers(sizes, 136, 256, device)
    bias = torch.randint(-9, 9, (136, 2), device=device).float().T
    expected = reference.grouped_gemm(a, b, sizes, bias)

    def transposed(tensor):
        return tensor.mT.contiguous().mT

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    def spaced(tensor):
        return tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor)

    for layout in (transposed, shifted, spaced):
        odd_a, odd_b = (
            ragtile.Quantized(layout(q.data), layout(q.scales), q.format) for q in (a, b)
        )
        out = shifted(torch.zeros(200, 136, device=device))
        ragtile.grouped_gemm(odd_a, odd_b, spaced(offs), bias=bias, out=out, validate=True)
        assert_rows_equal(out, expected)


def test_expanded_operands(device):
    a, b, _ = integers([1], 136, 256, device)
    a = ragtile.Quantized(a.data.expand(9, -1), a.scales.expand(9, -1), a.format)
    b = ragtile.Quantized(b.data.expand(2, -1, -1), b.scales.expand(2, -1, -1), b.format)
    result = ragtile.grouped_gemm(a, b, offsets([4, 5], device))
    assert_rows_equal(result, reference.grouped_gemm(a, b, [4, 5]))


def test_weights_past_two_gigabytes(device):
    a, last, _ = normal([1], 4096, 4096, device)
    data = torch.empty(129, 4096, 4096, dtype=FP8, device=device)
    data[-1] = last.data[0]
    b = ragtile.Quantized(data, last.scales.expand(129, -1, -1), last.format)
    result = ragtile.grouped_gemm(a, b, offsets([0] * 128 + [1], device))
    assert_rows_equal(result, ragtile.gemm(a, last))


@given(
    groups=st.integers(0, 5),
    capacity=st.integers(0, 9) | st.integers(0, 400),
    n=st.sampled_from([1, 100, 264, 640]),
    zero_tail=st.booleans(),
    gap=st.integers(0, 1),
    draws=st.data(),
)
def test_masked_groups(device, groups, capacity, n, zero_tail, gap, draws):
    counts = [draws.draw(st.integers(0, capacity)) for _ in range(groups)]
    counts = torch.tensor(counts, dtype=torch.int32, device=device)
    sizes = [capacity + gap] * groups
    a, b, _ = integers(sizes, n, 144, device)
    bias = torch.randint(-9, 9, (groups, n), device=device).float()

    def stacked(tensor):
        return tensor.unflatten(0, (groups, capacity + gap))[:, :capacity]

    out = torch.full((groups, capacity, n), 7.0, device=device)
    stack = ragtile.Quantized(stacked(a.data), stacked(a.scales), a.format)
    ragtile.masked_grouped_gemm(stack, b, counts, bias=bias, out=out, zero_tail=zero_tail)
    live = torch.arange(capacity, device=device) < counts[:, None]
    products = stacked(reference.grouped_gemm(a, b, sizes, bias))
    assert_rows_equal(out, torch.where(live[..., None], products, 0 if zero_tail else 7))
