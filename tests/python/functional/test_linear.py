"""`linear`, and dense products across the row counts at which their kernel changes."""

import pytest
import ragtile
import torch
from layers import FP8_ROW_LAYOUTS, WEIGHT_LAYOUTS, quantized_weight
from operands import assert_rows_close, offsets
from reference import FLOATS, raw

MICROSCALED = ["mxfp8", "mxfp4", "nvfp4"]
FORMATS = ["fp8_128x128", "fp8_1x128", "per_channel", "per_tensor", *MICROSCALED]


def as_multiplied(x, format):
    if format in MICROSCALED:
        return x.bfloat16().double()
    return ragtile.dequantize(ragtile.quantize(x.float(), "fp8_1x128"), torch.float32).double()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
@pytest.mark.parametrize("leading", [(), (0,), (3,), (2, 0), (2, 5), (2, 5, 7)])
def test_linear_matches_float64_on_the_values_that_it_multiplies(device, format, dtype, leading):
    x = torch.randn(*leading, 300, dtype=dtype, device=device)
    weight = quantized_weight(torch.randn(136, 300, device=device), format)
    bias = torch.randn(136, dtype=dtype, device=device)
    values = ragtile.dequantize(weight, torch.float32).double()
    expected = torch.nn.functional.linear(as_multiplied(x, format), values, bias.double())
    result = ragtile.linear(x, weight, bias)
    assert result.dtype == dtype
    assert_rows_close(result, expected)


@pytest.mark.parametrize("layout", WEIGHT_LAYOUTS, ids=str)
@pytest.mark.parametrize("leading", [(3, 5), (1, 5), (3, 1), (1, 1)])
def test_sequences_have_the_same_bits_however_they_lie(device, layout, leading):
    weight = ragtile.quantize(torch.randn(40, 160, device=device), **layout)
    x = torch.randn(*leading, 160, device=device).bfloat16()
    expected = ragtile.linear(x.flatten(0, 1), weight)
    by_position = x.transpose(0, 1).contiguous().transpose(0, 1)
    for same in (x, by_position, x.repeat(1, 1, 2)[..., :160], x.clone().requires_grad_()):
        result = ragtile.linear(same, weight)
        assert (result.shape, raw(result.detach())) == ((*leading, 40), raw(expected))


@pytest.mark.parametrize("layout", WEIGHT_LAYOUTS, ids=str)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (77, 259), (192, 1056), (4480, 384)])
def test_a_dense_row_has_the_bits_of_a_grouped_one_at_every_row_count(device, layout, n, k):
    weight = ragtile.quantize(torch.randn(n, k, device=device), **layout)
    x, bias = torch.randn(257, k, device=device), torch.randn(n, device=device)
    is_fp8 = weight.format == "fp8_128x128"
    rows = ragtile.quantize(x, "fp8_1x128") if is_fp8 else x.bfloat16()
    options = {"bias": bias[None], "out_dtype": torch.float32}
    expected = ragtile.grouped_gemm(
        rows, ragtile.stack([weight]), offsets([257], device), **options
    )
    for count in (1, 8, 9, 16, 17, 32, 33, 64, 65, 97, 129, 256):
        assert raw(ragtile.linear(x[:count], weight, bias)) == raw(expected[:count]), count


@pytest.mark.parametrize("layout", FP8_ROW_LAYOUTS, ids=str)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (77, 259), (192, 1056), (4480, 384)])
def test_an_fp8_row_has_the_bits_of_a_grouped_one_at_every_row_count(device, layout, n, k):
    weight = quantized_weight(torch.randn(n, k, device=device), **layout)
    x, bias = torch.randn(257, k, device=device), torch.randn(n, device=device)
    options = {"bias": bias[None], "out_dtype": torch.float32}
    expected = ragtile.grouped_gemm(
        ragtile.quantize(x, "fp8_1x128"), ragtile.stack([weight]), offsets([257], device), **options
    )
    for count in (1, 8, 9, 16, 17, 32, 33, 64, 65, 97, 129, 256):
        rows = ragtile.quantize(x[:count], "fp8_1x128")
        result = ragtile.gemm(rows, weight, bias=bias, out_dtype=torch.float32)
        assert raw(result) == raw(expected[:count]), count
        if weight.format == "fp8_1x128":
            assert raw(ragtile.linear(x[:count], weight, bias)) == raw(result), count


@pytest.mark.parametrize("format", ["fp8_128x128", "per_channel", "per_tensor", "bfloat16"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_shape_of_tile_gives_the_bits_of_a_grouped_product(device, format, dtype):
    """With few SMs, small products reach the widest tiles, and those of a last, short wave."""
    shapes = [(m, n, 1100) for m in (3, 50, 200) for n in range(45, 530, 32)]
    for m, n, k in [*shapes, (250, 552, 4200)] if device.type == "cuda" else shapes[::20]:
        x, weight = torch.randn(m, k, device=device), torch.randn(n, k, device=device)
        if format == "bfloat16":
            rows, weight = x.bfloat16(), weight.bfloat16()
            stack = weight[None]
        else:
            rows, weight = ragtile.quantize(x, "fp8_1x128"), quantized_weight(weight, format)
            stack = ragtile.stack([weight])
        bias, options = torch.randn(n, device=device).to(dtype), {"out_dtype": dtype, "max_sms": 4}
        expected = ragtile.grouped_gemm(
            rows, stack, offsets([m], device), bias=bias[None], **options
        )
        assert raw(ragtile.gemm(rows, weight, bias=bias, **options)) == raw(expected), (m, n)


@pytest.mark.parametrize("format", ["fp8_128x128", "per_channel", "nvfp4"])
def test_linear_follows_autocast_and_compiles_whole(device, format):
    torch.compiler.reset()
    weight = quantized_weight(torch.randn(64, 128, device=device), format)
    compiled = torch.compile(ragtile.linear, fullgraph=True, dynamic=True)
    for tokens in (5, 40):
        x = torch.randn(128, 2, tokens, device=device).permute(1, 2, 0)
        assert raw(compiled(x, weight)) == raw(ragtile.linear(x.contiguous(), weight))
    with torch.autocast(device.type, torch.bfloat16):
        assert ragtile.linear(x, weight).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 31)}, ValueError, r"x has shape \[2, 31\].*K = 32"),
        ({"x": torch.ones(())}, ValueError, r"x has shape \[\]"),
        ({"x": torch.ones(2, 32).int()}, TypeError, "x is torch.int32"),
        ({"x": torch.ones(2, 32, device="meta")}, ValueError, "x is on meta"),
        (
            {"weight": torch.ones(8, 32)},
            TypeError,
            "weight is torch.float32; it must be torch.bfloat16",
        ),
        ({"weight": ragtile.quantize(torch.ones(2, 8, 32), "mxfp4")}, ValueError, r"\[N, K\]"),
        ({"bias": torch.ones(7)}, ValueError, "N = 8"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    good = {"x": torch.ones(2, 32), "weight": ragtile.quantize(torch.ones(8, 32), "mxfp4")}
    with pytest.raises(error, match=message):
        ragtile.linear(**good | change)


@pytest.mark.parametrize("layout", WEIGHT_LAYOUTS + FP8_ROW_LAYOUTS[:3], ids=str)
def test_the_module_moves_casts_and_reloads(device, layout):
    weight, bias = quantized_weight(torch.randn(77, 259), **layout), torch.randn(77)
    module = ragtile.nn.QuantizedLinear(weight, bias).to(device, torch.bfloat16)
    blank = ragtile.nn.QuantizedLinear(quantized_weight(torch.zeros(77, 259), **layout), 0 * bias)
    blank.to(device).load_state_dict(module.state_dict())
    x = torch.randn(5, 259, device=device)
    expected = ragtile.linear(x, weight.to(device), bias.to(device, torch.bfloat16))
    assert (module.out_features, module.in_features) == module.weight.shape == (77, 259)
    assert raw(module(x)) == raw(blank(x)) == raw(expected)


def test_the_module_refuses_a_stack_when_it_is_made():
    with pytest.raises(ValueError, match=r"weight has shape \[2, 8, 32\]"):
        ragtile.nn.QuantizedLinear(ragtile.quantize(torch.randn(2, 8, 32), "mxfp4"))
