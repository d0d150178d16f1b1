import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ragtile._checks import (
    FLOATS,
    check_dtype,
    check_flag,
    check_input,
    check_limits,
    check_no_gradient,
)
from ragtile._formats import FORMATS, check_rank, checked_format, empty_aligned
from ragtile._library import define, native
from ragtile._quantized import Quantized, check_quantized, checked_global_scale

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
    native.quantize(_as_stack(x), out, pow2_scales, find, False)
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
    native.dequantize(q, _as_stack(out))
    return out


_quantize = define(
    "quantize",
    "(Tensor x, str format, Tensor? global_scale, bool swizzled, bool high_first, bool pow2_scales)"
    " -> (Tensor, Tensor, Tensor)",
    _run_quantize,
    _empty_quantized,
)
_dequantize = define(
    "dequantize",
    "(Tensor data, SymInt columns, ScalarType dtype, Tensor scales, Tensor? global_scale,"
    " str format, bool swizzled, bool high_first) -> Tensor",
    _run_dequantize,
    _empty_dequantized,
)


def quantize(
    x: Tensor,
    format: str,
    *,
    global_scale: Tensor | float | None = None,
    pow2_scales: bool = False,
    scale_layout: str = "row_major",
    nibble_order: str = "low_first",
) -> Quantized:
    """Quantizes `x` in blocks along its last dimension.

    Args:
        x: BF16, FP16 or FP32, with any strides and any leading dimensions.
        format: `fp8_1x128`, `fp8_128x128`, `mxfp8`, `mxfp4` or `nvfp4`.
        global_scale: for `nvfp4`, one value or one for each matrix. By default each matrix gets
            its largest finite magnitude / 2688.
        pow2_scales: for block FP8, round each scale up to a power of two.
        scale_layout: `swizzled` gives the one-byte scales in the tiles that cuBLAS reads.
        nibble_order: for FP4, which half of a byte holds the even element.
    """
    spec = checked_format(format, scale_layout, nibble_order)
    check_input("x", x, FLOATS)
    check_rank("x", x, format, scale_layout)
    check_flag("pow2_scales", pow2_scales)
    if pow2_scales and spec.scale_dtype != torch.float32:
        raise ValueError(f"pow2_scales is True, but {format} has no such option")
    given = checked_global_scale(global_scale, format, x)
    check_no_gradient("global_scale", given)

    data, scales, found = _quantize(
        x, format, given, scale_layout == "swizzled", nibble_order == "high_first", pow2_scales
    )
    return Quantized(
        data,
        scales,
        format,
        global_scale=found if format == "nvfp4" and given is None else given,
        scale_layout=scale_layout,
        nibble_order=nibble_order,
        shape=x.shape,
    )


def dequantize(q: Quantized, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of `q`, computed in FP32 and rounded once to `dtype`."""
    check_quantized("q", q)
    check_dtype("dtype", dtype, FLOATS)
    check_no_gradient("q.data", q.data)
    check_no_gradient("q.scales", q.scales)
    check_no_gradient("q.global_scale", q.global_scale)
    values: Tensor = _dequantize(
        q.data,
        q.shape[-1],
        dtype,
        q.scales,
        q.global_scale,
        q.format,
        q.scale_layout == "swizzled",
        q.nibble_order == "high_first",
    )
    return values
