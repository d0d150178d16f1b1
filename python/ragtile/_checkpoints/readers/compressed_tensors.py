"""compressed-tensors' convention, for weights only. Its global scale is the reciprocal of ours.

A group's `targets` may name classes of modules, which a file does not record. So every group is
checked to be readable, and then each weight's own tensors tell its format.
"""

import torch
from torch import Tensor

from ragtile._checkpoints.files import Checkpoint, Json, as_object
from ragtile._checkpoints.readers import scales
from ragtile._checkpoints.readers.common import Readers, Take, dtype_of, scaled_weights
from ragtile._checkpoints.readers.refusals import unreadable
from ragtile._tensor.formats import FORMATS, ceil_div
from ragtile._tensor.quantized import Quantized

NAME = "compressed-tensors"
STORAGE = {
    "fp8_1x128": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
# FP8 weights are "naive-quantized" where the activations are not quantized.
_READABLE_STORAGE = (*STORAGE.values(), "naive-quantized", "mixed-precision")
_GROUP_SIZES = {8: (None, -1, 32, 128), 4: (16, 32)}
_BLOCKS = (scales.MX_BLOCK, scales.GROUP_BLOCK, scales.SQUARE_BLOCK)


def data_name(name: str, format: str) -> str:
    return f"{name}_packed" if FORMATS[format].per_byte == 2 else name


def elements_of(format: str) -> Json:
    spec = FORMATS[format]
    return {"type": "float", "num_bits": 8 // spec.per_byte, "group_size": spec.block_columns}


def has_joined_halves(name: str, data: Tensor) -> bool:
    """compressed-tensors' expert packer joins gate and up after each was quantized alone."""
    return name.endswith("gate_up_proj.weight") and data.dim() == 3 and data.shape[1] % 2 == 0


def _row_scales_of_halves(data: Tensor, stored: Tensor) -> Tensor:
    """Gives each row its own scales, if the halves' scales do not fit the joined matrix."""
    experts, half = len(data), data.shape[1] // 2
    if stored.shape == (experts, 2):
        return stored.repeat_interleave(half, 1)
    height, width = scales.SQUARE_BLOCK
    grid = (experts, 2 * ceil_div(half, height), ceil_div(data.shape[2], width))
    if half % height and stored.shape == grid:
        rows = stored.reshape(experts, 2, -1, grid[2]).repeat_interleave(height, 2)
        return rows[:, :, :half].flatten(1, 2).contiguous()
    return stored


def _read_fp8(take: Take, name: str) -> Quantized:
    data, stored = take(name), take(f"{name}_scale")
    if has_joined_halves(name, data):
        stored = _row_scales_of_halves(data, stored)
    return scales.fp8(data, stored, _BLOCKS)


def read_fp4(take: Take, name: str) -> Quantized:
    data, stored = take(f"{name}_packed"), take(f"{name}_scale")
    if stored.dtype != torch.float8_e4m3fn:
        return Quantized(data, scales.as_exponents(stored), "mxfp4")
    inverse = take(f"{name}_global_scale").float()
    # Arithmetic on the meta device would import PyTorch's compiler, which takes seconds.
    global_scale = inverse if inverse.is_meta else inverse.reciprocal()
    if has_joined_halves(name, data) and inverse.shape == (len(data), 2):
        per_row = global_scale[..., None].expand(-1, -1, data.shape[1] // 2)
        return Quantized(data, stored, "nvfp4", global_scale=per_row.reshape(*data.shape[:2], 1))
    return Quantized(data, stored, "nvfp4", global_scale=global_scale.squeeze())


def _unreadable_kind(weights: Json, storage: object) -> str | None:
    bits, size, block = (weights.get(key) for key in ("num_bits", "group_size", "block_structure"))
    if weights.get("type") == "int":
        return f"INT{bits} weights"
    if weights.get("type") != "float":
        return f"weights of type {weights.get('type')!r}"
    if bits not in (4, 8):
        return f"FP{bits} weights"
    if size not in _GROUP_SIZES[bits]:
        return f"FP{bits} weights in groups of {size}"
    if block not in (None, "128x128", *map(list, _BLOCKS)):
        return f"FP{bits} weights in blocks of {block}"
    if weights.get("symmetric") is False:
        return f"FP{bits} weights with zero points"
    if storage == "dense":
        return "weights that were calibrated but saved uncompressed"
    return None if storage in _READABLE_STORAGE else "weights in an unknown packing"


def _check_marker(marker: Json, checkpoint: Checkpoint) -> None:
    if marker.get("transform_config"):
        raise unreadable(checkpoint, "rotated weights", "transform_config is set")
    sparsity = as_object(marker.get("sparsity_config") or {}, "sparsity_config")
    if (storage := sparsity.get("format", "dense")) != "dense":
        raise unreadable(checkpoint, "sparse weights", f"{NAME}' format {storage!r}")
    for name, group in as_object(marker.get("config_groups") or {}, "config_groups").items():
        if as_object(group, name).get("weights") is None:  # it quantizes activations or a cache
            continue
        storage = group.get("format") or marker.get("format")
        if kind := _unreadable_kind(as_object(group["weights"], f"weights in {name}"), storage):
            raise unreadable(checkpoint, kind, f"{NAME}' format {storage!r} in {name}")


def readers(marker: Json, checkpoint: Checkpoint) -> Readers:
    _check_marker(marker, checkpoint)
    return {
        name: read_fp4 if dtype_of(checkpoint, name) in (None, "U8") else _read_fp8
        for name in scaled_weights(checkpoint, "_scale")
    }
