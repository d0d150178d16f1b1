"""`grouped_linear`: the forward product and both gradients in block FP8."""

from typing import Any, cast

import torch
from torch import Tensor

from ragtile import _native
from ragtile._functional.gradients import gradient_target
from ragtile._functional.weights import Kept, Weights, check_weight, operands_of, uncached
from ragtile._ops.gemm import GROUPED, GemmOptions
from ragtile._ops.operand import Operand, from_block_fp8, from_frozen, from_plain
from ragtile._ops.quantize import quantize_per_token
from ragtile._ops.registry import exported
from ragtile._ops.training import (
    add_weight_gradient,
    bias_gradient,
    check_no_overlap,
    quantize_both_ways,
    weight_gradient,
)
from ragtile._tensor.checks import (
    FLOATS,
    are_concrete,
    check_activation_format,
    check_first_derivative,
    check_inference,
    check_like,
    check_sizes,
    check_takes_activations,
    check_tensor,
    checked_max_sms,
)
from ragtile._tensor.formats import BFLOAT16, FP8_1X128, FP8_128X128, FP8_PER_TOKEN, row_format
from ragtile._tensor.quantized import Quantized


class _GroupedLinear(torch.autograd.Function):
    """It reads only the quantized copies, and takes `x` and `weight` to give them gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias_target: Tensor | None,
        bias: Tensor | None,
        operands: tuple[Operand, Operand],
        kept_rows: tuple[Tensor | None, Tensor | None],
        kept: Kept,
        offs: Tensor,
        accumulator: Tensor | None,
        dtype: torch.dtype,
        max_sms: int,
    ) -> Tensor:
        ctx.save_for_backward(offs, *kept_rows, *kept.tensors())
        ctx.kept = kept.settings()
        # Saving it would check its version, which other backward passes may change meanwhile.
        ctx.accumulator = accumulator
        ctx.dtypes = [None if t is None else t.dtype for t in (x, weight, bias_target)]
        ctx.max_sms = max_sms
        return GROUPED.returning(dtype, *operands, offs, GemmOptions(bias, max_sms=max_sms))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        offs, x_data, x_scales, *kept = ctx.saved_tensors
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        dx = dweight = dbias = None
        if wants_x or wants_weight:
            formats = FP8_1X128 if wants_x else None, FP8_1X128 if wants_weight else None
            rows = quantize_both_ways(dy, offs, *formats)
        if wants_x:
            pair = rows.straight(FP8_1X128), Kept(*kept, *ctx.kept).transposed()
            dx = GROUPED.returning(x_dtype, *pair, offs, GemmOptions(max_sms=ctx.max_sms))
        if wants_weight:
            pair = rows.transposed(FP8_1X128), from_block_fp8(FP8_128X128, x_data, x_scales)
            if ctx.accumulator is None:
                dweight = weight_gradient(weight_dtype, *pair, offs, ctx.max_sms)
            else:
                add_weight_gradient(ctx.accumulator, *pair, offs, ctx.max_sms)
        if wants_bias:
            dbias = bias_gradient(dy, offs).to(bias_dtype)
        return dx, dweight, dbias, *[None] * 8


def result_dtype(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None  # faster than `x.device.type`
    if kind is not None and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def check_accumulator(name: str, accumulator: Tensor, weight: Tensor | Quantized) -> None:
    if isinstance(weight, Quantized):
        raise TypeError(f"{name} is given, but a Quantized weight has no gradient")
    sizes = dict(zip("GNK", weight.shape, strict=True))
    check_like(name, accumulator, (torch.float32,), sizes, weight.device)
    if not accumulator.is_contiguous():
        raise ValueError(f"{name} has strides {list(accumulator.stride())}; it must be contiguous")


def grouped_linear(
    x: Tensor,
    weight: Weights,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    accumulate_into: Tensor | None = None,
    max_sms: int | None = None,
    activation_format: str | None = None,
) -> Tensor:
    """Multiplies rows `offs[g-1]:offs[g]` of `x` by `weight[g]` transposed, in FP8, with autograd.

    Args:
        x: `[M, K]`, the groups' rows back to back. The result has its dtype, or autocast's.
        weight: `[G, N, K]` with any strides, quantized on each call; or a `WeightCache` of it; or
            a frozen `Quantized` in any format.
        offs: int32 `[G]`, each group's end row. Later rows give zeros and get zero gradients.
        bias: `[G, N]`.
        accumulate_into: a contiguous FP32 `[G, N, K]`. The backward pass adds the weight's
            gradient to it, and leaves `weight.grad` alone. It must not overlap another argument.
        max_sms: on a GPU, each GEMM uses at most this many multiprocessors.
        activation_format: as in `moe`.
    """
    check_activation_format(activation_format)
    stack: Tensor | Quantized
    if isinstance(weight, Quantized):
        stack, rows_as = weight, row_format(weight.format, activation_format)
        check_sizes("weight", weight.shape, {"G": None, "N": None, "K": None})
        check_takes_activations("weight", weight.format, activation_format)
        from_frozen("weight", weight)
    else:
        stack, rows_as = uncached(weight), activation_format or FP8_1X128
        check_weight(stack)
        if rows_as != BFLOAT16:
            check_takes_activations("weight", FP8_128X128, activation_format)
    groups, n, k = stack.shape
    check_like("x", x, FLOATS, {"M": None, "K": k}, stack.device)
    check_like("offs", offs, (torch.int32,), {"G": groups}, stack.device)
    if bias is not None:
        check_like("bias", bias, FLOATS, {"G": groups, "N": n}, stack.device)
    if are_concrete(x.shape[0], groups, n, k):
        _native.check_training_sizes(x.shape[0], groups, n, k)
    if accumulate_into is not None:
        check_accumulator("accumulate_into", accumulate_into, stack)
        with torch.no_grad():
            offs = check_no_overlap(offs, accumulate_into, x, cast(Tensor, stack), bias)
    sms = checked_max_sms(max_sms)

    training = torch.is_grad_enabled()
    if rows_as == BFLOAT16 and not isinstance(stack, Quantized):
        check_tensor(f"with activation_format={BFLOAT16!r}, weight", stack, (torch.bfloat16,))
        check_inference(x=x, weight=stack, bias=bias)
        source, straight, kept = None, from_plain(stack.detach()), Kept()
    else:
        source, straight, kept = operands_of(weight, training and x.requires_grad)
    kept_rows: tuple[Tensor | None, Tensor | None] = None, None
    if rows_as == BFLOAT16:
        rows = from_plain(x.detach().bfloat16())
    elif rows_as == FP8_PER_TOKEN:
        rows = from_block_fp8(FP8_1X128, *quantize_per_token(x.detach()))
    else:
        trains = training and source is not None and source.requires_grad
        copies = quantize_both_ways(x.detach(), offs, FP8_1X128, FP8_128X128 if trains else None)
        rows, kept_rows = (
            copies.straight(FP8_1X128),
            (copies.transposed_data, copies.transposed_scales),
        )
    y: Tensor = _GroupedLinear.apply(
        x,
        gradient_target(source),
        gradient_target(bias),
        None if bias is None else bias.detach(),
        (rows, straight),
        kept_rows,
        kept,
        offs,
        accumulate_into,
        result_dtype(x),
        sms,
    )
    return exported(y, x, source, bias)
