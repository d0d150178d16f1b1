"""A comfy-kitchen backend for its NVFP4 and MXFP8 quantizers. Call `register()` once."""

import logging
import math
import sys

import torch
from comfy_kitchen.constraints import ExactDims, FunctionConstraints, ParamConstraint
from comfy_kitchen.registry import registry
from torch import Tensor

import ragtile

__all__ = ["dequantize_mxfp8", "dequantize_nvfp4", "quantize_mxfp8", "quantize_nvfp4", "register"]

_NAME = "ragtile"
_FLOATS = torch.bfloat16, torch.float16, torch.float32
# The size of a block, the codes in a byte, and the types of the data and of the scales.
_TENSORS = {
    "nvfp4": (16, 2, torch.uint8, torch.float8_e4m3fn),
    "mxfp8": (32, 1, torch.float8_e4m3fn, torch.float8_e8m0fnu),
}
_logger = logging.getLogger(__name__)


def _scale_shape(rows: int, blocks: int) -> tuple[int, int]:
    return rows + -rows % 128, blocks + -blocks % 4


def _wrapped(
    data: Tensor, scales: Tensor, format: str, global_scale: Tensor | None, high_first: bool
) -> ragtile.Quantized:
    order = "high_first" if high_first else "low_first"
    return ragtile.Quantized(
        data, scales, format, global_scale=global_scale, scale_layout="swizzled", nibble_order=order
    )


def _quantize(
    x: Tensor, format: str, global_scale: Tensor | None, pad: bool, high_first: bool
) -> tuple[Tensor, Tensor]:
    block, per_byte, data_dtype, scale_dtype = _TENSORS[format]
    if x.dim() != 2 or (x.shape[1] % block and not pad):
        raise ValueError(
            f"x has shape {list(x.shape)}; it must be a matrix, and unless pad_{block}x is set "
            f"its columns must be a multiple of {block}"
        )
    rows, columns = (size + -size % block for size in x.shape) if pad else x.shape
    data = x.new_empty((rows, columns // per_byte), dtype=data_dtype)
    scales = x.new_empty(_scale_shape(rows, columns // block), dtype=scale_dtype)
    out = _wrapped(data, scales, format, global_scale, high_first)
    ragtile.quantize_into(out, _without_gradient(x))
    return data, scales


def _dequantize(
    qx: Tensor,
    block_scales: Tensor,
    format: str,
    global_scale: Tensor | None,
    high_first: bool,
    dtype: torch.dtype,
) -> Tensor:
    block, per_byte, _, scale_dtype = _TENSORS[format]
    # comfy-kitchen also takes these scales flattened, and E8M0 as plain bytes.
    if block_scales.dtype == torch.uint8:
        block_scales = block_scales.view(scale_dtype)
    rows, columns = _scale_shape(len(qx), math.ceil(qx.shape[-1] * per_byte / block))
    if block_scales.numel() == rows * columns:
        block_scales = block_scales.reshape(rows, columns)
    with torch.no_grad():
        q = _wrapped(qx, block_scales, format, global_scale, high_first)
        return ragtile.dequantize(q, dtype)


def _without_gradient(tensor: Tensor) -> Tensor:
    """Gradients are the concern of comfy-kitchen's own operators."""
    return tensor.detach() if tensor.requires_grad else tensor


def quantize_nvfp4(
    x: Tensor,
    per_tensor_scale: Tensor,
    epsilon: float = 0.0,
    pad_16x: bool = False,
    hi_first: bool = True,
) -> tuple[Tensor, Tensor]:
    """`epsilon` is unused, as in comfy-kitchen."""
    scale = _without_gradient(per_tensor_scale).to(x.device)
    return _quantize(x, "nvfp4", scale, pad_16x, hi_first)


def dequantize_nvfp4(
    qx: Tensor,
    per_tensor_scale: Tensor,
    block_scales: Tensor,
    output_type: torch.dtype = torch.bfloat16,
    hi_first: bool = True,
) -> Tensor:
    scale = per_tensor_scale.to(qx.device)
    return _dequantize(qx, block_scales, "nvfp4", scale, hi_first, output_type)


def quantize_mxfp8(x: Tensor, pad_32x: bool = False) -> tuple[Tensor, Tensor]:
    return _quantize(x, "mxfp8", None, pad_32x, False)


def dequantize_mxfp8(
    qx: Tensor, block_scales: Tensor, output_type: torch.dtype = torch.bfloat16
) -> Tensor:
    return _dequantize(qx, block_scales, "mxfp8", None, False, output_type)


def _log_status(on_gpu: bool) -> None:
    active = f"ragtile {ragtile.__version__} is active as comfy-kitchen's NVFP4 and MXFP8 backend"
    if not registry.is_available(_NAME):
        _logger.warning("ragtile is not active: its backend is disabled in comfy-kitchen.")
    elif on_gpu:
        _logger.info("%s, on the GPU and the CPU.", active)
    elif reason := ragtile.why_gpu_is_unusable():
        _logger.warning("%s on the CPU only, not on the GPU: %s.", active, reason)
    else:
        _logger.info("%s on the CPU only: PyTorch finds no CUDA GPU.", active)


def register() -> None:
    """Makes ragtile comfy-kitchen's first choice for these four functions, and logs where."""
    on_gpu = ragtile.gemm_kernels() is not None
    devices = frozenset({"cpu", "cuda"} if on_gpu else {"cpu"})
    floats = ParamConstraint(dtypes=frozenset(_FLOATS))
    scale = ParamConstraint(dtypes=frozenset({torch.float32}))

    def matrix(*dtypes: torch.dtype) -> ParamConstraint:
        return ParamConstraint(dtypes=frozenset(dtypes), shape_rules=(ExactDims(2),))

    parameters = {
        "quantize_nvfp4": {"x": matrix(*_FLOATS), "per_tensor_scale": scale},
        "dequantize_nvfp4": {
            "qx": matrix(torch.uint8),
            "per_tensor_scale": scale,
            "output_type": floats,
        },
        "quantize_mxfp8": {"x": matrix(*_FLOATS)},
        "dequantize_mxfp8": {"qx": matrix(torch.float8_e4m3fn), "output_type": floats},
    }
    capabilities = {
        name: FunctionConstraints(params=params, default_devices=devices)
        for name, params in parameters.items()
    }
    registry.register(_NAME, sys.modules[__name__], capabilities)
    # The registry has no public way to read its order.
    registry.set_priority([_NAME, *(name for name in registry._priority if name != _NAME)])
    _log_status(on_gpu)
