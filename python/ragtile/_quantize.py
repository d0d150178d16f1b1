"""`quantize` and `dequantize`."""

import torch
from torch import Tensor

from ragtile._checks import FLOATS, check_dtype, check_flag, check_input, check_no_gradient
from ragtile._ops import quantize as operators
from ragtile._ops.operand import encoding_of, from_quantized
from ragtile._quantized import (
    Quantized,
    check_quantized,
    check_rank,
    checked_format,
    checked_global_scale,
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
            its finite amax divided by 2688.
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

    encoding = encoding_of(format, scale_layout, nibble_order, x.shape[-1])
    data, scales, found = operators.quantize(x, given, encoding, pow2_scales)
    return Quantized(
        data,
        scales,
        format,
        global_scale=found if spec.has_global_scale and given is None else given,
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
    values: Tensor = operators.dequantize(*from_quantized(q), dtype)
    return values
