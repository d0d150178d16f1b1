"""The quantizer of the backward pass. Its layout is what the C interface promises."""

import numpy as np
import pytest
import ragtile
import reference
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from operands import offsets
from ragtile._ops.training import quantize_both_ways, quantize_both_ways_into
from ragtile._tensor.formats import FP8_1X128, FP8_128X128
from reference import FLOATS, raw


def assert_same_bytes(data, scales, expected):
    assert (raw(data), raw(scales)) == (raw(expected.data), raw(expected.scales))


@given(
    sizes=st.lists(st.integers(0, 300), max_size=5),
    spare=st.integers(0, 140),
    columns=st.sampled_from([1, 24, 128, 131, 272]),
    dtype=st.sampled_from(FLOATS),
    format=st.sampled_from([FP8_1X128, FP8_128X128]),
)
@example(sizes=[], spare=0, columns=1, dtype=torch.bfloat16, format=FP8_1X128)
def test_blocks_restart_at_each_group(device, sizes, spare, columns, dtype, format):
    rows = sum(sizes) + spare
    x = (torch.randn(rows, columns) * torch.rand(rows, 1)).to(device, dtype)
    arguments = (x, offsets(sizes, device), FP8_1X128, format)
    out = quantize_both_ways(*arguments)
    for data, scales in (out[:2], out[2:]):  # so that an unwritten byte shows
        data.view(torch.uint8).fill_(0xFF)
        scales.fill_(torch.nan)
    quantize_both_ways_into(out, *arguments)
    assert_same_bytes(out.data, out.scales, ragtile.quantize(x, FP8_1X128))

    codes = np.zeros((columns, rows + 32 * len(sizes)), np.uint8)
    scales = np.full(out.transposed_scales.shape, 2.0**-126, np.float32)
    for group, span in enumerate(reference.spans([*sizes, spare])):
        expected = reference.quantize(x[span].T, format)
        column, block = 32 * (span.start // 32 + group), span.start // 128 + group
        codes[:, column : column + expected.codes.shape[1]] = expected.codes
        scales[:, block : block + expected.scales.shape[1]] = expected.scales
    assert raw(out.transposed_data) == codes.tobytes()
    assert raw(out.transposed_scales) == scales.tobytes()


@pytest.mark.parametrize(
    "formats", [(FP8_128X128, FP8_128X128), (FP8_1X128, FP8_128X128), (FP8_128X128, FP8_1X128)]
)
@pytest.mark.parametrize(
    "view",
    [lambda w: w, lambda w: w.mT, lambda w: w[:, 1::2, 3::2], lambda w: w[0, :1].expand(130, -1)],
    ids=["plain", "transposed", "strided", "expanded"],
)
def test_a_stack_equals_two_calls_of_quantize(device, formats, view):
    weight = torch.randn(2, 264, 200, device=device, dtype=torch.bfloat16)
    weight[1, 5, 7] = torch.inf
    out = quantize_both_ways(view(weight), None, *formats)
    assert_same_bytes(*out[:2], ragtile.quantize(view(weight), formats[0]))
    assert_same_bytes(*out[2:], ragtile.quantize(view(weight).mT, formats[1]))
