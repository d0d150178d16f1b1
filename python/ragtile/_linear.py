"""`grouped_linear`: the forward product and both gradients in block FP8."""

from typing import Any

import torch
from torch import Tensor

from ragtile import _native
from ragtile._checks import (
    FLOATS,
    are_concrete,
    check_first_derivative,
    check_like,
    checked_max_sms,
)
from ragtile._formats import FP8_1X128, FP8_128X128
from ragtile._ops.gemm import GROUPED
from ragtile._ops.training import (
    BothWays,
    add_weight_gradient,
    bias_gradient,
    check_no_overlap,
    gemm_operands,
    quantize_both_ways,
    weight_gradient,
)
from ragtile._weight_cache import WeightCache, check_weight, poisoned_if_stale, uncached


class _GroupedLinear(torch.autograd.Function):
    """It reads only the quantized copies, and takes `x` and `weight` to give them gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: BothWays,
        weights: BothWays,
        offs: Tensor,
        accumulator: Tensor | None,
        dtype: torch.dtype,
        max_sms: int,
    ) -> Tensor:
        ctx.save_for_backward(*rows[2:], *weights[2:], offs)
        # Saving it would check its version, which other backward passes may change meanwhile.
        ctx.accumulator = accumulator
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        ctx.max_sms = max_sms
        options = (bias, True, False, max_sms)
        return GROUPED.returning(
            *gemm_operands(*rows[:2], *weights[:2]), offs, *options, dtype=dtype
        )

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        x_data, x_scales, weight_data, weight_scales, offs = ctx.saved_tensors
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        dx = dweight = dbias = None
        if wants_x or wants_weight:
            formats = FP8_1X128 if wants_x else None, FP8_1X128 if wants_weight else None
            rows = quantize_both_ways(dy, offs, *formats)
        if wants_x:
            options = (None, True, False, ctx.max_sms)
            dx = GROUPED.returning(
                *gemm_operands(*rows[:2], weight_data, weight_scales), offs, *options, dtype=x_dtype
            )
        if wants_weight:
            operands = (*gemm_operands(*rows[2:], x_data, x_scales), offs, ctx.max_sms)
            if ctx.accumulator is None:
                dweight = weight_gradient(weight_dtype, *operands)
            else:
                add_weight_gradient(ctx.accumulator, *operands)
        if wants_bias:
            dbias = bias_gradient(dy, offs).to(bias_dtype)
        return dx, dweight, dbias, *[None] * 6


def result_dtype(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None  # faster than `x.device.type`
    if kind is not None and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def linear(
    x: Tensor,
    weight: Tensor | WeightCache,
    offs: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    accumulator: Tensor | None = None,
    max_sms: int = 0,
) -> Tensor:
    """`grouped_linear` on checked arguments."""
    training = torch.is_grad_enabled()
    if isinstance(weight, WeightCache):
        if training and x.requires_grad and not weight._backward:
            raise ValueError(
                "an input requires a gradient, but a weight's cache has backward=False"
            )
        offs = poisoned_if_stale(weight, offs)  # Bad offsets make every product NaN.
        weights, weight = weight._copies, weight.weight
    else:
        transposed = FP8_128X128 if training and x.requires_grad else None
        weights = quantize_both_ways(weight.detach(), None, FP8_128X128, transposed)
    transposed = FP8_128X128 if training and weight.requires_grad else None
    rows = quantize_both_ways(x.detach(), offs, FP8_1X128, transposed)
    y: Tensor = _GroupedLinear.apply(
        x, weight, bias, rows, weights, offs, accumulator, dtype, max_sms
    )
    return y


def grouped_linear(
    x: Tensor,
    weight: Tensor | WeightCache,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    accumulate_into: Tensor | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """Multiplies rows `offs[g-1]:offs[g]` of `x` by `weight[g]` transposed, in FP8, with autograd.

    Args:
        x: `[M, K]`, the groups' rows back to back. The result has its dtype, or autocast's.
        weight: `[G, N, K]` with any strides, quantized on each call; or a `WeightCache` of it.
        offs: int32 `[G]`, each group's end row. Later rows give zeros and get zero gradients.
        bias: `[G, N]`.
        accumulate_into: a contiguous FP32 `[G, N, K]`. The backward pass adds the weight's
            gradient to it, and leaves `weight.grad` alone. It must not overlap another argument.
        max_sms: on a GPU, each GEMM uses at most this many multiprocessors.
    """
    plain = uncached(weight)
    check_weight(plain)
    groups, n, k = plain.shape
    check_like("x", x, FLOATS, {"M": None, "K": k}, plain.device)
    check_like("offs", offs, (torch.int32,), {"G": groups}, plain.device)
    if bias is not None:
        check_like("bias", bias, FLOATS, {"G": groups, "N": n}, plain.device)
    if are_concrete(x.shape[0], groups, n, k):
        _native.check_training_sizes(x.shape[0], groups, n, k)
    if accumulate_into is not None:
        sizes = {"G": groups, "N": n, "K": k}
        check_like("accumulate_into", accumulate_into, (torch.float32,), sizes, plain.device)
        if not accumulate_into.is_contiguous():
            strides = list(accumulate_into.stride())
            raise ValueError(f"accumulate_into has strides {strides}; it must be contiguous")
        with torch.no_grad():
            offs = check_no_overlap(offs, accumulate_into, x, plain, bias)
    return linear(x, weight, offs, bias, result_dtype(x), accumulate_into, checked_max_sms(max_sms))
