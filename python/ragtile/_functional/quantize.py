"""`quantize` and `dequantize`."""

import torch
from torch import Tensor

from ragtile._ops import quantize as operators
from ragtile._ops.operand import encoding_of, from_frozen
from ragtile._tensor.checks import (
    FLOATS,
    check_choice,
    check_device,
    check_dtype,
    check_flag,
    check_input,
    check_method,
    check_no_gradient,
)
from ragtile._tensor.formats import FORMATS, FP8_1X128, FP8_PER_TOKEN
from ragtile._tensor.quantized import (
    Quantized,
    check_quantized,
    check_rank,
    checked_format,
    checked_global_scale,
)


def _check_importance(importance: Tensor, x: Tensor, method: str) -> None:
    """The operator checks the values, which a traced tensor does not have."""
    if method != "search":
        raise ValueError(f"importance is given, but method is {method!r}; only 'search' uses it")
    check_input("importance", importance, FLOATS)
    shared, each = [x.shape[-1]], [*x.shape[:-2], x.shape[-1]]
    if list(importance.shape) != (shared if importance.dim() == 1 else each):
        raise ValueError(
            f"importance has shape {list(importance.shape)}; it must be {shared}, one value for "
            "each column of x" + (f", or {each} for a row for each matrix" if x.dim() > 2 else "")
        )
    check_device("importance", importance.device, x.device)


def quantize(
    x: Tensor,
    format: str,
    *,
    global_scale: Tensor | float | None = None,
    pow2_scales: bool = False,
    scale_layout: str = "row_major",
    nibble_order: str = "low_first",
    method: str = "nearest",
    importance: Tensor | None = None,
    symmetric: bool = True,
) -> Quantized:
    """Quantizes `x` in blocks along its last dimension.

    Args:
        x: BF16, FP16 or FP32, with any strides and any leading dimensions.
        format: `fp8_1x128`, `fp8_128x128`, `mxfp8`, `mxfp4`, `nvfp4`, `int4_g32`, `int4_g64` or
            `int4_g128`. Or `fp8_per_token`, which gives `fp8_1x128` with one scale for each row.
        global_scale: for `nvfp4`, one value or one for each matrix. By default each matrix gets
            its finite amax divided by 2688, or by 1536 for the search.
        pow2_scales: for block FP8, round each scale up to a power of two.
        scale_layout: `swizzled` gives the one-byte scales in the tiles that cuBLAS reads.
        nibble_order: for 4 bits, which half of a byte holds the even element.
        method: `nearest` takes each block's scale from its amax. `search`, for the 4-bit
            formats, also tries the scales near that one, and keeps the least squared error.
        importance: for the search, the weight of each column's squared error: `[K]`, or `[G, K]`
            with the leading dimensions of `x`. Checking its values waits for a GPU once.
        symmetric: for INT4, False gives each group a zero point of its own.
    """
    check_choice("format", format, (*FORMATS, FP8_PER_TOKEN))
    is_per_token = format == FP8_PER_TOKEN
    format = FP8_1X128 if is_per_token else format
    spec = checked_format(format, scale_layout, nibble_order)
    check_input("x", x, FLOATS)
    check_rank("x", x, format, scale_layout)
    check_flag("pow2_scales", pow2_scales)
    if pow2_scales and is_per_token:
        raise ValueError(f"pow2_scales is True, but {FP8_PER_TOKEN} has no such option")
    if pow2_scales and spec.scale_dtype != torch.float32:
        raise ValueError(f"pow2_scales is True, but {format} has no such option")
    check_flag("symmetric", symmetric)
    if not (symmetric or spec.has_zero_points):
        raise ValueError(f"symmetric is False, but {format} has no zero points")
    given = checked_global_scale(global_scale, format, x)
    check_no_gradient("global_scale", given)
    check_method("method", method, format)
    if importance is not None:
        _check_importance(importance, x, method)
    if is_per_token:
        return Quantized(*operators.quantize_per_token(x), format)

    encoding = encoding_of(format, scale_layout, nibble_order, x.shape[-1])
    data, scales, found = operators.quantize(
        x, given, encoding, pow2_scales, method == "search", importance, symmetric
    )
    return Quantized(
        data,
        scales,
        format,
        global_scale=found if spec.has_global_scale and given is None else given,
        zero_points=None if symmetric else found,
        scale_layout=scale_layout,
        nibble_order=nibble_order,
        shape=x.shape,
    )


def quantize_into(out: Quantized, x: Tensor) -> None:
    """Quantizes the matrix `x` into the tensors of `out`, with its layout and its global scale.

    `x` is padded with zeros to the shape of `out`, unless that is in `fp8_per_token`.
    """
    check_quantized("out", out)
    check_input("x", x, FLOATS)
    if out.scale_layout == "swizzled" and not out.scales.is_contiguous():
        raise ValueError("out has swizzled scales, so they must be contiguous")
    operators.quantize_into(from_frozen("out", out), x, zero_extend=out.shape != x.shape)


def dequantize(q: Quantized, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of `q`, computed in FP32 and rounded once to `dtype`."""
    check_quantized("q", q)
    check_dtype("dtype", dtype, FLOATS)
    return operators.dequantize(from_frozen("q", q), dtype)
