"""`linear` and `norm_linear`: a dense layer on frozen weights."""

import math
from typing import Any

import torch
from torch import Tensor

from ragtile import _native
from ragtile._functional.gradients import gradient_target, unflattened
from ragtile._functional.grouped_linear import result_dtype
from ragtile._functional.norm import as_matrix, checked_norm, sum_of
from ragtile._functional.weights import Kept
from ragtile._ops import dense as operators
from ragtile._ops.dense import Norm
from ragtile._ops.operand import ROWS_AS, Operand, from_frozen, from_plain, from_quantized
from ragtile._ops.registry import can_skip_dispatcher, exported
from ragtile._tensor.checks import (
    FLOATS,
    are_concrete,
    check_activation_format,
    check_device,
    check_first_derivative,
    check_inference,
    check_input,
    check_like,
    check_no_tangent,
    check_sizes,
    check_takes_activations,
    check_tensor,
    in_forward_mode,
)
from ragtile._tensor.formats import BFLOAT16, FP8_1X128, row_format
from ragtile._tensor.quantized import Quantized, weight_format

_ALL_FLOATS = (*FLOATS, torch.float64)


def _at_most_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _product(
    x: Tensor, rows_as: str, weight: Operand, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return operators.linear(dtype, x, weight, bias, ROWS_AS[rows_as])


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias_target: Tensor | None,
        rows_as: str,
        weight: Operand,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        kept = Kept(*weight) if x.requires_grad else Kept()
        ctx.save_for_backward(*kept.tensors())
        ctx.kept, ctx.x_dtype = kept.settings(), x.dtype
        ctx.bias_dtype = None if bias_target is None else bias_target.dtype
        return _product(x, rows_as, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        dx = dbias = None
        if ctx.needs_input_grad[0]:
            transposed = Kept(*ctx.saved_tensors, *ctx.kept).transposed()
            dx = _product(dy, FP8_1X128, transposed, None, ctx.x_dtype)
        if ctx.needs_input_grad[1]:
            dbias = dy.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return dx, dbias, None, None, None, None


def check_layer(
    weight: Quantized | Tensor, bias: Tensor | None, activation_format: str | None
) -> None:
    format = weight_format("weight", weight)
    check_sizes("weight", weight.shape, {"N": None, "K": None})
    if bias is not None:
        check_like("bias", bias, _ALL_FLOATS, {"N": weight.shape[0]}, weight.device)
    check_activation_format(activation_format)
    check_takes_activations("weight", format, activation_format)


def _checked_width(x: Tensor, weight: Quantized | Tensor) -> int:
    n, k = weight.shape
    shape = x.shape
    if not shape or shape[-1] != k:
        raise ValueError(f"x has shape {list(shape)}; it must be [..., K = {k}]")
    check_device("x", x.device, weight.device)
    if are_concrete(*shape, n):
        _native.check_linear_sizes(math.prod(shape[:-1]), n, k)
    return n


def _operand_of(weight: Quantized | Tensor, **inputs: Tensor | None) -> Operand:
    if isinstance(weight, Quantized):
        return from_frozen("weight", weight)
    check_inference(weight=weight, **inputs)
    return from_plain(weight)


def linear(
    x: Tensor,
    weight: Quantized | Tensor,
    bias: Tensor | None = None,
    *,
    activation_format: str | None = None,
) -> Tensor:
    """`torch.nn.functional.linear` with a frozen weight. `x` and `bias` get gradients.

    Args:
        x: `[..., K]`, of any float type. It is quantized to `fp8_1x128` for weights in block FP8,
            and rounded to BF16 for the others. The result has its dtype, or autocast's.
        weight: `[N, K]`, in any format, or a plain BF16 tensor. With that there are no gradients.
        bias: `[N]`, added in FP32.
        activation_format: as in `moe`.
    """
    check_layer(weight, bias, activation_format)
    return run_checked_layer(x, weight, bias, activation_format)


def _direct_call(
    x: Tensor, weight: Quantized | Tensor, bias: Tensor | None, activation_format: str | None
) -> Tensor | None:
    """Eager inference, with the least host time. None if C++ cannot take the call as it stands."""
    operand = from_quantized(weight) if isinstance(weight, Quantized) else from_plain(weight)
    if not (
        can_skip_dispatcher((x, operand, bias))
        and x.dim() in (2, 3)
        and x.is_contiguous()
        and (x.shape[-1], x.device) == (weight.shape[1], weight.device)
        and x.dtype in FLOATS
        and (dtype := result_dtype(x)) in FLOATS
        and (bias is None or bias.dtype in FLOATS)
    ):
        return None
    return operators.run_linear(dtype, x, operand, bias, ROWS_AS[activation_format])


def run_checked_layer(
    x: Tensor, weight: Quantized | Tensor, bias: Tensor | None, activation_format: str | None
) -> Tensor:
    check_tensor("x", x, _ALL_FLOATS)
    if (result := _direct_call(x, weight, bias, activation_format)) is not None:
        return result
    if in_forward_mode():
        check_no_tangent("x", x)
        check_no_tangent("bias", bias)
    n = _checked_width(x, weight)
    matrix = _at_most_float32(as_matrix(x))
    bias = None if bias is None else _at_most_float32(bias)
    dtype = torch.float64 if x.dtype == torch.float64 else result_dtype(x)
    out_dtype = dtype if dtype in FLOATS else torch.float32
    format = weight.format if isinstance(weight, Quantized) else BFLOAT16
    operands = row_format(format, activation_format), _operand_of(weight, x=x, bias=bias)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        values = None if bias is None else bias.detach()
        result = _FrozenLinear.apply(matrix, gradient_target(bias), *operands, values, out_dtype)
    else:
        result = _product(matrix, *operands, bias, out_dtype)
    if dtype is not out_dtype:
        result = result.to(dtype)
    return exported(unflattened(result, (*x.shape[:-1], n)), x, bias)


def norm_linear(
    x: Tensor,
    norm: Norm,
    weight: Quantized | Tensor,
    bias: Tensor | None = None,
    *,
    activation_format: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear` after a norm, in BF16 and with no gradients. Returns its result and the sum."""
    check_layer(weight, bias, activation_format)
    norm, n = checked_norm(x, norm), _checked_width(x, weight)
    if bias is not None:
        check_input("bias", bias, FLOATS)
    operand, rows_as = _operand_of(weight), ROWS_AS[activation_format]
    out, total = operators.norm_linear(as_matrix(x), norm, operand, bias, rows_as)
    return unflattened(out, (*x.shape[:-1], n)), sum_of(x, norm, total)
