"""compressed-tensors' marker, and the names that its writer shares."""

from collections.abc import Iterator

from torch import Tensor

from ragtile._checkpoints.files import Json, as_object
from ragtile._checkpoints.readers import scales
from ragtile._checkpoints.readers.common import Scheme, unreadable
from ragtile._tensor.formats import FORMATS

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
_BLOCKS = {"128x128": scales.SQUARE_BLOCK} | {
    str(list(block)): block for block in (scales.MX_BLOCK, scales.GROUP_BLOCK, scales.SQUARE_BLOCK)
}


def data_name(name: str, format: str) -> str:
    return f"{name}_packed" if FORMATS[format].per_byte == 2 else name


def elements_of(format: str) -> Json:
    spec = FORMATS[format]
    return {"type": "float", "num_bits": 8 // spec.per_byte, "group_size": spec.block_columns}


def has_joined_halves(name: str, data: Tensor) -> bool:
    """compressed-tensors' expert packer joins gate and up after each was quantized alone."""
    return name.endswith("gate_up_proj.weight") and data.dim() == 3 and data.shape[1] % 2 == 0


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
    if block is not None and str(block) not in _BLOCKS:
        return f"FP{bits} weights in blocks of {block}"
    if weights.get("symmetric") is False:
        return f"FP{bits} weights with zero points"
    if storage == "dense":
        return "weights that were calibrated but saved uncompressed"
    return None if storage in _READABLE_STORAGE else "weights in an unknown packing"


def whole_refusal(marker: Json) -> str | None:
    """These change weights that have no scale too."""
    if marker.get("transform_config"):
        return unreadable("rotated weights", "transform_config is set")
    sparsity = as_object(marker.get("sparsity_config") or {}, "sparsity_config")
    if (storage := sparsity.get("format", "dense")) != "dense":
        return unreadable("sparse weights", f"{NAME}' format {storage!r}")
    return None


def schemes(marker: Json) -> Iterator[Scheme]:
    for name, group in as_object(marker.get("config_groups") or {}, "config_groups").items():
        if as_object(group, name).get("weights") is None:  # it quantizes activations or a cache
            continue
        weights = as_object(group["weights"], f"weights in {name}")
        storage = group.get("format") or marker.get("format")
        kind = _unreadable_kind(weights, storage)
        refusal = kind and unreadable(kind, f"{NAME}' format {storage!r} in {name}")
        block = _BLOCKS.get(str(weights.get("block_structure") or [1, weights.get("group_size")]))
        for target in map(str, group.get("targets") or [""]):
            is_class = target[:1].isupper() and "." not in target  # A file records no classes.
            yield Scheme("" if is_class else target, block, refusal)
