"""`grouped_gemm`, `masked_grouped_gemm` and `gemm`."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ragtile._ops.gemm import GROUPED, MASKED, SINGLE, Gemm, GemmOptions
from ragtile._ops.operand import Operand, from_frozen, from_plain
from ragtile._tensor.checks import (
    FLOATS,
    check_dtype,
    check_flag,
    check_format,
    check_input,
    check_tensor,
    checked_max_sms,
)
from ragtile._tensor.formats import BFLOAT16, FP8_1X128, ROW_FORMATS
from ragtile._tensor.quantized import Quantized, check_quantized, weight_format

_DEFAULTS = GemmOptions()


def _rank_error(name: str, shape: torch.Size) -> ValueError:
    return ValueError(f"{name} has shape {list(shape)}; it must be a matrix or a stack of matrices")


def _checked_operand(name: str, q: Quantized, formats: Collection[str]) -> Operand:
    # Each condition is tested here first, because a call costs more than its test.
    if not (isinstance(q, Quantized) and q.format in formats):
        check_quantized(name, q)
        check_format(name, q.format, formats)
    if not 2 <= len(q.shape) <= 3:
        raise _rank_error(name, q.shape)
    return from_frozen(name, q)


def _checked_plain(name: str, tensor: Tensor) -> Operand:
    check_input(name, tensor, (torch.bfloat16,))
    if not 2 <= tensor.dim() <= 3:
        raise _rank_error(name, tensor.shape)
    return from_plain(tensor)


def _checked_rows(a: Any, b_format: str) -> Operand:
    """C++ tells rows that have one scale each from those with one for each block."""
    formats = ROW_FORMATS[b_format]
    if BFLOAT16 in formats and not isinstance(a, Quantized):
        return _checked_plain("a", a)
    if formats == (BFLOAT16,):
        raise ValueError(
            f"b has format {b_format}, so a must be a plain BF16 tensor, not quantized"
        )
    is_fp8 = isinstance(a, Quantized) and a.format == FP8_1X128
    return _checked_operand("a", a, (FP8_1X128,) if is_fp8 else formats)


def _multiply(
    operators: Gemm,
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    groups: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    zero_tail: bool,
    validate: bool,
    max_sms: int | None,
) -> Tensor:
    if isinstance(b, Quantized):
        format, weights = b.format, _checked_operand("b", b, ROW_FORMATS)
    else:
        format, weights = weight_format("b", b), _checked_plain("b", b)
    operands = _checked_rows(a, format), weights, groups
    default_result = bias is None and out is None and out_dtype is None
    if default_result and zero_tail is True and validate is False and max_sms is None:
        return operators.returning(torch.bfloat16, *operands, _DEFAULTS)

    if bias is not None:
        check_input("bias", bias, FLOATS)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, FLOATS)
    check_flag("zero_tail", zero_tail)
    check_flag("validate", validate)
    options = GemmOptions(bias, zero_tail, validate, checked_max_sms(max_sms))
    if out is None:
        return operators.returning(out_dtype or torch.bfloat16, *operands, options)
    check_input("out", out, FLOATS)
    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}; they must agree")
    operators.writing(out, *operands, options)
    return out


def grouped_gemm(
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    zero_tail: bool = True,
    validate: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """Multiplies rows `offs[g-1]:offs[g]` of `a` by `b[g]` transposed, for each group `g`.

    Args:
        a: `[M, K]`, the groups' rows back to back.
        b: `[G, N, K]`. With `a` in `fp8_1x128` it is `fp8_128x128`, `fp8_1x128` or `mxfp4`, or
            any 4-bit format if `a` has one scale for each row. With `a` a plain BF16 tensor it is
            one too, or is `mxfp8`, `mxfp4`, `nvfp4` or INT4.
        offs: int32 `[G]`, each group's end row.
        bias: `[G, N]`, added in FP32.
        out: a contiguous `[M, N]` to write into.
        out_dtype: BF16, FP16 or FP32; by default that of `out`, or else BF16.
        zero_tail: write zeros to the rows past `offs[-1]`.
        validate: on a GPU, wait and raise for bad `offs`, which otherwise give an output of NaN.
        max_sms: on a GPU, use at most this many multiprocessors.
    """
    check_tensor("offs", offs, (torch.int32,))
    return _multiply(GROUPED, a, b, offs, bias, out, out_dtype, zero_tail, validate, max_sms)


def masked_grouped_gemm(
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    counts: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    zero_tail: bool = True,
    validate: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """Multiplies the first `counts[g]` rows of `a[g]` by `b[g]` transposed.

    `a` is `[G, capacity, K]`, `counts` is int32 `[G]` and the result is `[G, capacity, N]`, its
    other rows following `zero_tail`. The rest is as in `grouped_gemm`.
    """
    check_tensor("counts", counts, (torch.int32,))
    return _multiply(MASKED, a, b, counts, bias, out, out_dtype, zero_tail, validate, max_sms)


def gemm(
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """`grouped_gemm` with one group: `b` is `[N, K]` and `bias` is `[N]`."""
    return _multiply(SINGLE, a, b, None, bias, out, out_dtype, True, False, max_sms)
