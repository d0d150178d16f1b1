"""What NVIDIA's Model Optimizer exports. Each weight's own tensors tell its format."""

from functools import partial

import torch
from torch import Tensor

from ragtile._checkpoints.files import Checkpoint, Json, as_object
from ragtile._checkpoints.readers import scales
from ragtile._checkpoints.readers.common import (
    Readers,
    Take,
    dtype_of,
    holds_codes,
    is_layer_weight,
    scaled_weights,
    stems,
)
from ragtile._checkpoints.readers.refusals import SMOOTHED, check_scaled, unreadable
from ragtile._tensor.formats import FORMATS
from ragtile._tensor.quantized import Quantized

NAME = "modelopt"
MARKER_FILE = "hf_quant_config.json"
# Each algorithm that can be read, with its group size if it has one.
_GROUP_SIZES = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN")),
    "FP8_PB_WO": 128,
    **dict.fromkeys(("MXFP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), 32),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), 16),
}
_UNREADABLE = {
    **dict.fromkeys(("W4A16_AWQ", "W4A8_AWQ"), "INT4 weights"),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), "INT8 weights"),
    **dict.fromkeys(("NVFP4_AWQ", "NVFP4_SVD"), SMOOTHED),
}


def read_nvfp4(take: Take, name: str) -> Quantized:
    data, stored = take(name), take(f"{name}_scale")
    return Quantized(data, stored, "nvfp4", global_scale=take(f"{name}_scale_2"))


def _without_block_axes(stored: Tensor) -> Tensor:
    """Block scales keep an axis of length 1 for a block's rows, and one for its columns."""
    return stored.squeeze((-3, -1)) if stored.dim() == 4 else stored


def _read(take: Take, name: str) -> Quantized:
    """A weight that has no global scale."""
    data, stored = take(name), take(f"{name}_scale")
    if data.dtype != torch.uint8:
        return scales.fp8(data, _without_block_axes(stored), (scales.MX_BLOCK, scales.SQUARE_BLOCK))
    if stored.dtype == torch.float8_e4m3fn:
        raise KeyError(f"{name}_scale_2")  # it is NVFP4, and needs one
    return Quantized(data, scales.as_exponents(stored), "mxfp4")


def _transposed(part: Tensor) -> Tensor:
    return part.view(torch.uint8).mT.contiguous().view(part.dtype)


def _read_transposed_stack(take: Take, name: str) -> Quantized:
    """The experts of Llama 4 and gpt-oss are stored as `[E, K, N]`."""
    data, stored = take(name), take(f"{name}_weight_scale")
    if data.dim() != 3:
        raise ValueError(f"it has shape {list(data.shape)}; it must be [E, K, N]")
    if stored.dtype == torch.float8_e4m3fn:
        global_scale = take(f"{name}_weight_scale_2")
        return Quantized(_transposed(data), _transposed(stored), "nvfp4", global_scale=global_scale)
    if stored.dtype == torch.uint8 or stored.dim() > 3:  # their blocks do not follow K
        raise ValueError("it is MXFP8, MXFP4 or block FP8, but is stored as [E, K, N]")
    return scales.fp8(_transposed(data), stored)


def _check_algorithm(entry: Json, checkpoint: Checkpoint) -> None:
    algorithm, size = str(entry.get("quant_algo")).upper(), entry.get("group_size")
    evidence = f"ModelOpt's quant_algo is {entry.get('quant_algo')!r}"
    if algorithm not in _GROUP_SIZES:
        raise unreadable(checkpoint, _UNREADABLE.get(algorithm, f"{algorithm} weights"), evidence)
    if (wanted := _GROUP_SIZES[algorithm]) and size not in (None, wanted):
        raise unreadable(checkpoint, f"{algorithm} weights in groups of {size}", evidence)


def check_scale_order(checkpoint: Checkpoint) -> None:
    """For the export to a single file, which swizzles on request and does not record it."""
    for name in scaled_weights(checkpoint, "_scale_2"):
        if holds_codes(checkpoint, name) and (scale := checkpoint.tensors.get(f"{name}_scale")):
            *leading, width = checkpoint.tensors[name].shape
            if scale.shape == FORMATS["nvfp4"].scale_shape((*leading, 2 * width), swizzled=True):
                evidence = f"ModelOpt's single-file export does not say if {name}_scale is swizzled"
                raise unreadable(checkpoint, "NVFP4 scales in an unknown order", evidence)


def readers(marker: Json, checkpoint: Checkpoint) -> Readers:
    if marker.get("quant_algo") == "MIXED_PRECISION":
        layers = as_object(marker.get("quantized_layers", {}), "quantized_layers")
        for layer, entry in layers.items():
            _check_algorithm(as_object(entry, f"{layer} in quantized_layers"), checkpoint)
    elif marker.get("quant_algo") is not None:  # None if only the cache is quantized
        _check_algorithm(marker, checkpoint)
    stacks = stems(checkpoint.tensors, "_weight_scale")
    found = {
        **dict.fromkeys(scaled_weights(checkpoint, "_scale"), _read),
        **dict.fromkeys(scaled_weights(checkpoint, "_scale_2"), read_nvfp4),
        **dict.fromkeys(filter(partial(holds_codes, checkpoint), stacks), _read_transposed_stack),
    }
    # Packed FP4 keeps the weight's own name here, so bare bytes have lost their scales.
    packed = (name for name in checkpoint.tensors if dtype_of(checkpoint, name) == "U8")
    check_scaled(checkpoint, filter(is_layer_weight, packed), found)
    return found
