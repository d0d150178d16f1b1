"""The quantizers as operators."""

import math

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.operand import Operand, for_native, from_block_fp8, layout_of
from ragtile._ops.registry import operator
from ragtile._tensor.formats import FORMATS, FP8_1X128, empty_aligned


def _as_stack(tensor: Tensor) -> Tensor:
    """C++ takes a matrix or a stack of them. For tensors allocated here this is a view."""
    if tensor.dim() == 1:
        return tensor.unsqueeze(0)
    if tensor.dim() <= 3:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-2]), *tensor.shape[-2:])


def _stacked(operand: Operand) -> Operand:
    data, scales, extra, encoding = operand = for_native(operand)
    if 2 <= data.dim() <= 3:
        return operand
    if extra is not None and (extra.dim() > 3 or layout_of(encoding).format.has_zero_points):
        extra = _as_stack(extra)
    scales = None if scales is None else _as_stack(scales)
    return Operand(_as_stack(data), scales, extra, encoding)


def _empty_quantized(
    x: Tensor, global_scale: Tensor | None, encoding: int, symmetric: bool, **_: object
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result is the zero points, or a global scale that has to be found, or else empty."""
    format, swizzled = layout_of(encoding)
    blocks = format.scale_shape(x.shape, swizzled)
    find = format.has_global_scale and global_scale is None
    return (
        empty_aligned(format.data_shape(x.shape), format.data_dtype, x.device),
        x.new_empty(blocks, dtype=format.scale_dtype),
        x.new_empty(x.shape[:-2] if find else (0,), dtype=torch.float32)
        if symmetric
        else x.new_empty(blocks, dtype=torch.uint8),
    )


def _checked_importance(importance: Tensor) -> Tensor:
    rows = importance.float().flatten(0, -2) if importance.dim() > 1 else importance.float()
    # C++ checks the values only on the CPU, and nothing can read them while a graph is captured.
    if rows.is_cuda and not torch.cuda.is_current_stream_capturing():
        _native.check_importance_values(rows.cpu())
    return rows


@operator("quantize", _empty_quantized)
def quantize(
    x: Tensor,
    global_scale: Tensor | None,
    encoding: int,
    pow2_scales: bool,
    search: bool,
    importance: Tensor | None,
    symmetric: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    _native.check_limits("x", x.shape)
    data, scales, found = _empty_quantized(x, global_scale, encoding, symmetric)
    find = global_scale is None and layout_of(encoding).format.has_global_scale
    out = _stacked(
        Operand(data, scales, found if find or not symmetric else global_scale, encoding)
    )
    if importance is not None:
        importance = _checked_importance(importance)
    _native.quantize(out, _as_stack(x), pow2_scales, find, False, search, importance)
    return data, scales, found


def _empty_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    format = FORMATS[FP8_1X128]
    data = empty_aligned(x.shape, format.data_dtype, x.device)
    return data, x.new_empty(*x.shape[:-1], min(x.shape[-1], 1), dtype=format.scale_dtype)


@operator("quantize_per_token", _empty_tokens)
def quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    _native.check_limits("x", x.shape)
    data, scales = _empty_tokens(x)
    if x.numel():
        codes, each, rows = (t.reshape(-1, t.shape[-1]) for t in (data, scales, x))
        _native.quantize(from_block_fp8(FP8_1X128, codes, each), rows, False, False, False)
    return data, scales


def quantize_into(out: Operand, x: Tensor, zero_extend: bool) -> None:
    """With `zero_extend`, `out` may have more rows and columns than the matrix `x`."""
    out = for_native(out)
    # C++ cannot see the negative bit, and no dispatcher resolves it on this path.
    if out.extra is not None and out.extra.is_neg():
        out = out._replace(extra=out.extra.resolve_neg())
    _native.quantize(out, x.resolve_neg(), False, False, zero_extend)
    written = out[:3] if layout_of(out.encoding).format.has_zero_points else out[:2]
    torch.autograd.graph.increment_version([part for part in written if part is not None])


@operator("dequantize", lambda q, dtype: q.data.new_empty(q.logical_shape(), dtype=dtype))
def dequantize(q: Operand, dtype: torch.dtype) -> Tensor:
    shape = q.logical_shape()
    _native.check_limits("q", shape)
    out = q.data.new_empty(shape, dtype=dtype)
    _native.dequantize(_as_stack(out), _stacked(q))
    return out
