"""The quantizers as operators."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ragtile import _native
from ragtile._checks import (
    check_limits,
)
from ragtile._formats import FORMATS, empty_aligned
from ragtile._ops.registry import define

if TYPE_CHECKING:
    from ragtile._native import Parts


def _as_stack(tensor: Tensor) -> Tensor:
    """C++ takes a matrix or a stack of them. For tensors made here this is a view."""
    if tensor.dim() == 1:
        return tensor.unsqueeze(0)
    if tensor.dim() <= 3:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-2]), *tensor.shape[-2:])


def native_parts(
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    format: str,
    swizzled: bool,
    high_first: bool,
    columns: int,
) -> "Parts":
    if global_scale is not None and global_scale.dim() > 1:
        global_scale = global_scale.flatten()
    scales = _as_stack(scales.contiguous() if swizzled else scales)
    code = FORMATS[format].code
    return code, _as_stack(data), scales, global_scale, swizzled, high_first, columns


def _empty_quantized(
    x: Tensor, format: str, global_scale: Tensor | None, swizzled: bool, *_: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result is the global scale if it has to be found, and otherwise has no elements."""
    spec = FORMATS[format]
    find = format == "nvfp4" and global_scale is None
    return (
        empty_aligned(spec.data_shape(x.shape), spec.data_dtype, x.device),
        x.new_empty(spec.scale_shape(x.shape, swizzled), dtype=spec.scale_dtype),
        x.new_empty(x.shape[:-2] if find else (0,), dtype=torch.float32),
    )


def _run_quantize(
    x: Tensor,
    format: str,
    global_scale: Tensor | None,
    swizzled: bool,
    high_first: bool,
    pow2_scales: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    check_limits("x", x.shape)
    data, scales, found = _empty_quantized(x, format, global_scale, swizzled)
    find = format == "nvfp4" and global_scale is None
    out = native_parts(
        data, scales, found if find else global_scale, format, swizzled, high_first, x.shape[-1]
    )
    _native.quantize(_as_stack(x), out, pow2_scales, find, False)
    return data, scales, found


def _empty_dequantized(data: Tensor, columns: int, dtype: torch.dtype, *_: object) -> Tensor:
    return data.new_empty((*data.shape[:-1], columns), dtype=dtype)


def _run_dequantize(
    data: Tensor,
    columns: int,
    dtype: torch.dtype,
    scales: Tensor,
    global_scale: Tensor | None,
    format: str,
    swizzled: bool,
    high_first: bool,
) -> Tensor:
    check_limits("q", (*data.shape[:-1], columns))
    out = _empty_dequantized(data, columns, dtype)
    q = native_parts(data, scales, global_scale, format, swizzled, high_first, columns)
    _native.dequantize(q, _as_stack(out))
    return out


quantize = define(
    "quantize",
    "(Tensor x, str format, Tensor? global_scale, bool swizzled, bool high_first, bool pow2_scales)"
    " -> (Tensor, Tensor, Tensor)",
    _run_quantize,
    _empty_quantized,
)
dequantize = define(
    "dequantize",
    "(Tensor data, SymInt columns, ScalarType dtype, Tensor scales, Tensor? global_scale,"
    " str format, bool swizzled, bool high_first) -> Tensor",
    _run_dequantize,
    _empty_dequantized,
)
