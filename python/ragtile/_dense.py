"""`linear`: a dense layer on quantized weights."""

import torch
from torch import Tensor

from ragtile._checks import FLOATS, check_device, check_input, check_like, check_sizes
from ragtile._formats import BFLOAT16, row_format
from ragtile._gemm import gemm
from ragtile._linear import result_dtype
from ragtile._quantize import quantize
from ragtile._quantized import Quantized, check_quantized

_ALL_FLOATS = (*FLOATS, torch.float64)


def _at_most_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def rows_for(
    matrix: Tensor, weight: Quantized, activation_format: str | None
) -> Tensor | Quantized:
    """`matrix` in the format that `weight` is multiplied by."""
    format = row_format(weight.format, activation_format)
    return matrix.bfloat16() if format == BFLOAT16 else quantize(_at_most_float32(matrix), format)


def check_layer(weight: Quantized, bias: Tensor | None) -> None:
    check_quantized("weight", weight)
    check_sizes("weight", weight.shape, {"N": None, "K": None})
    if bias is not None:
        check_like("bias", bias, _ALL_FLOATS, {"N": weight.shape[0]}, weight.device)


def linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` with a quantized weight, for inference.

    Args:
        x: `[..., K]`, of any float type. It is rounded to BF16 for microscaled weights, and
            quantized to `fp8_1x128` for the others. The result has its dtype, or autocast's.
        weight: `[N, K]`, in any format.
        bias: `[N]`, added in FP32.
    """
    return linear_with(x, weight, bias, None)


def linear_with(
    x: Tensor, weight: Quantized, bias: Tensor | None, activation_format: str | None
) -> Tensor:
    check_input("x", x, _ALL_FLOATS)
    check_layer(weight, bias)
    n, k = weight.shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [..., K = {k}]")
    check_device("x", x.device, weight.device)
    if bias is not None:
        bias = _at_most_float32(bias)

    matrix = x.flatten(0, -2) if x.dim() > 1 else x[None]
    rows = rows_for(matrix, weight, activation_format)
    dtype = torch.float64 if x.dtype == torch.float64 else result_dtype(x)
    result = gemm(rows, weight, bias=bias, out_dtype=dtype if dtype in FLOATS else torch.float32)
    return result.to(dtype).view(*x.shape[:-1], n)
