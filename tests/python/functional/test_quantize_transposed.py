"""A transposed input gives the bytes of its contiguous copy, on every backend."""

import math

import pytest
import ragtile
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOATS, FORMATS, is_fp4, parts, random_values

pytestmark = pytest.mark.parametrize(
    ("format", "method"),
    [*((format, "nearest") for format in FORMATS), ("mxfp4", "search"), ("nvfp4", "search")],
)


def assert_same_as_copy(x, format, **options):
    expected = parts(ragtile.quantize(x.contiguous(), format, **options))
    assert parts(ragtile.quantize(x, format, **options)) == expected, (x.shape, x.stride())


@pytest.mark.parametrize("dtype", FLOATS)
def test_whole_and_partial_tiles(device, format, method, dtype):
    shapes = [(256, 512), (1024, 1152), (136, 264), (129, 257), (2, 1), (3, 200, 136), (70, 8, 16)]
    for shape in shapes:
        x = torch.randn(shape, device=device).to(dtype)
        assert_same_as_copy(x.mT, format, method=method)


@given(
    leading=st.sampled_from([(), (), (1,), (3,), (2, 2)]),
    sizes=st.tuples(*[st.integers(1, 300) | st.integers(1, 40).map(lambda count: 8 * count)] * 2),
    dtype=st.sampled_from(FLOATS),
    kind=st.sampled_from(["normal", "wide", "sparse", "bits"]),
    offset=st.sampled_from([0, 0, 1, 4]),
    gap=st.sampled_from([0, 0, 1, 8]),
    draws=st.data(),
)
def test_any_tensor(device, format, method, leading, sizes, dtype, kind, offset, gap, draws):
    rows, columns = sizes
    options = {"method": method}
    if format.startswith("fp8"):
        options["pow2_scales"] = draws.draw(st.booleans())
    else:
        options["scale_layout"] = draws.draw(st.sampled_from(["row_major", "swizzled"]))
    if is_fp4(format):
        options["nibble_order"] = draws.draw(st.sampled_from(["low_first", "high_first"]))
    if format == "nvfp4":
        options["global_scale"] = draws.draw(st.sampled_from([None, 0.003]))
    if method == "search" and draws.draw(st.booleans()):
        shape = (*draws.draw(st.sampled_from([(), leading])), columns)
        options["importance"] = torch.rand(shape, device=device) ** 4

    # What lies around the view is large, so that reading it would change a scale.
    stored = (*leading, columns, rows + gap)
    memory = torch.full((offset + math.prod(stored),), 6e4, dtype=dtype, device=device)
    x = memory[offset:].view(stored)[..., :rows]
    x.copy_(random_values(kind, x.shape, dtype))
    assert_same_as_copy(x.mT, format, **options)
