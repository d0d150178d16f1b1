"""Every message that the compiled module words itself."""

import pytest
import ragtile
import torch
from operands import ones

FOUR_DIMENSIONS = r"has shape \[1, 1, 1, 4\]; it must have at most 3 dimensions"


@pytest.mark.parametrize("name", ["offs", "bias", "out"])
def test_too_many_dimensions(name):
    arguments = dict(zip(("a", "b", "offs"), ones([1], 4, 128, "cpu"), strict=True))
    arguments[name] = torch.ones(1, 1, 1, 4, dtype=torch.int32 if name == "offs" else torch.float32)
    with pytest.raises(ValueError, match=f"{name} {FOUR_DIMENSIONS}"):
        ragtile.grouped_gemm(**arguments)


def test_a_part_of_an_operand_is_named():
    a, b, _ = ones([1], 4, 128, "cpu")
    b.scales = torch.ones(1, 1, 1, 4)
    with pytest.raises(ValueError, match=f"b.scales {FOUR_DIMENSIONS}"):
        ragtile.gemm(a, b)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int8, torch.bool, torch.float8_e5m2])
def test_an_unknown_dtype(dtype):
    a, b, _ = ones([1], 4, 128, "cpu")
    a.scales = a.scales.to(dtype)
    with pytest.raises(TypeError, match=f"a.scales is {dtype}; no ragtile function takes that"):
        ragtile.gemm(a, b)


def test_caching_after_a_cast_to_double():
    layer = ragtile.nn.GroupedLinear(2, 8, 8)
    layer.cache_weights()
    with pytest.raises(TypeError, match=r"weight is torch\.float64"):
        layer.double().cache_weights()


@pytest.mark.parametrize(
    ("shape", "limit"),
    [
        ((2**31, 1), f"{2**31 - 1} rows or matrices"),
        ((2**16, 2**15, 1, 1), f"{2**31 - 1} rows or matrices"),
        ((2**30 + 1,), f"{2**30} columns"),
        ((2**20, 2**20 + 1), f"{2**40} elements"),
    ],
)
def test_the_limits_on_one_tensor(shape, limit):
    with pytest.raises(ValueError, match="limit") as caught:
        ragtile.quantize(torch.ones(()).expand(shape), "mxfp8")
    assert str(caught.value) == f"x has shape {list(shape)}; the limit is {limit}"
