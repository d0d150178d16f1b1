"""`linear`: a dense layer on quantized weights."""

import math
from typing import Any

import torch
from torch import Tensor

from ragtile import _native
from ragtile._functional.gemm import gemm
from ragtile._functional.gradients import gradient_target
from ragtile._functional.grouped_linear import check_frozen, result_dtype
from ragtile._functional.quantize import quantize
from ragtile._functional.weights import Kept, operands_of
from ragtile._ops.gemm import SINGLE
from ragtile._ops.operand import from_quantized
from ragtile._ops.registry import exported
from ragtile._tensor.checks import (
    FLOATS,
    are_concrete,
    check_device,
    check_first_derivative,
    check_like,
    check_no_tangent,
    check_sizes,
    check_tensor,
)
from ragtile._tensor.formats import BFLOAT16, FP8_1X128, row_format
from ragtile._tensor.quantized import Quantized, check_quantized

_ALL_FLOATS = (*FLOATS, torch.float64)


def _at_most_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def rows_for(
    matrix: Tensor, weight: Quantized, activation_format: str | None
) -> Tensor | Quantized:
    """`matrix` in the format that `weight` is multiplied by."""
    format = row_format(weight.format, activation_format)
    return matrix.bfloat16() if format == BFLOAT16 else quantize(_at_most_float32(matrix), format)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias_target: Tensor | None,
        bias: Tensor | None,
        weight: Quantized,
        activation_format: str | None,
        dtype: torch.dtype,
    ) -> Tensor:
        kept = operands_of(weight, x.requires_grad).kept
        ctx.save_for_backward(*kept[:3])
        ctx.kept, ctx.dtypes = (
            kept[3:],
            (x.dtype, None if bias_target is None else bias_target.dtype),
        )
        return gemm(rows_for(x, weight, activation_format), weight, bias=bias, out_dtype=dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        dx = dbias = None
        if ctx.needs_input_grad[0]:
            transposed = Kept(*ctx.saved_tensors, *ctx.kept).transposed()
            rows = from_quantized(quantize(dy, FP8_1X128))
            dx = SINGLE.returning(*rows, *transposed, None, dtype=ctx.dtypes[0])
        if ctx.needs_input_grad[1]:
            dbias = dy.sum(0, dtype=torch.float32).to(ctx.dtypes[1])
        return dx, dbias, None, None, None, None


def check_layer(weight: Quantized, bias: Tensor | None) -> None:
    check_quantized("weight", weight)
    check_sizes("weight", weight.shape, {"N": None, "K": None})
    if bias is not None:
        check_like("bias", bias, _ALL_FLOATS, {"N": weight.shape[0]}, weight.device)


def linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` with a quantized weight. `x` and `bias` get gradients.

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
    check_tensor("x", x, _ALL_FLOATS)
    check_no_tangent("x", x)
    check_layer(weight, bias)
    n, k = weight.shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [..., K = {k}]")
    check_device("x", x.device, weight.device)
    if bias is not None:
        bias = _at_most_float32(bias)

    if are_concrete(*x.shape, n):
        _native.check_linear_sizes(math.prod(x.shape[:-1]), n, k)
    matrix = x.flatten(0, -2) if x.dim() > 1 else x[None]
    dtype = torch.float64 if x.dtype == torch.float64 else result_dtype(x)
    out_dtype = dtype if dtype in FLOATS else torch.float32
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        check_frozen("weight", weight)
        options = activation_format, out_dtype
        result: Tensor = _FrozenLinear.apply(
            _at_most_float32(matrix),
            gradient_target(bias),
            None if bias is None else bias.detach(),
            weight,
            *options,
        )
    else:
        rows = rows_for(matrix, weight, activation_format)
        result = gemm(rows, weight, bias=bias, out_dtype=out_dtype)
    return exported(result.to(dtype).view(*x.shape[:-1], n), x, bias)
