"""What the markers of DeepSeek, compressed-tensors and ModelOpt say about their weights."""

from collections.abc import Iterator

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.layout import Json, as_object
from ragtile._checkpoints.readers.common import (
    WHOLE_ROW,
    Groups,
    Scheme,
    integer_obstacle,
    layer_of,
    unreadable,
)
from ragtile._checkpoints.readers.parts import group
from ragtile._checkpoints.readers.refusals import SMOOTHED
from ragtile._checkpoints.readers.scales import GROUP_BLOCK, MX_BLOCK, SQUARE_BLOCK, WIDTHS
from ragtile._tensor.formats import FORMATS

COMPRESSED_TENSORS, MODELOPT = "compressed-tensors", "modelopt"
PACK_QUANTIZED = "pack-quantized"
STORAGE = {
    "fp8_1x128": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
# FP8 weights are "naive-quantized" where the activations are not quantized.
_READABLE_STORAGE = (*STORAGE.values(), "naive-quantized", "mixed-precision")
_UNCOMPRESSED = "weights that were calibrated but saved uncompressed"
_GROUP_SIZES = {8: (None, -1, 32, 128), 4: (16, 32)}
_BLOCKS = {"128x128": SQUARE_BLOCK} | {
    str(list(block)): block for block in (MX_BLOCK, GROUP_BLOCK, SQUARE_BLOCK)
}
# Each of ModelOpt's algorithms that can be read, with its group size if it has one.
_ALGORITHMS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN")),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), 128),
    **dict.fromkeys(("MXFP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"), 32),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), 16),
}
_UNREADABLE = {
    **dict.fromkeys(("W4A16_AWQ", "W4A8_AWQ"), "INT4 weights from ModelOpt"),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), "INT8 weights"),
    **dict.fromkeys(("NVFP4_AWQ", "NVFP4_SVD"), SMOOTHED),
}


def of_deepseek(marker: Json) -> list[Scheme]:
    """Others publish under this marker too."""
    match block := marker.get("weight_block_size"):
        case None:
            return []
        case [int(height), int(width)] if height > 0 and width in WIDTHS:
            return [Scheme("", (height, width))]
    kind = "FP8 weights whose blocks are not 32 or 128 columns wide"
    return [Scheme("", refusal=unreadable(kind, f"weight_block_size is {block}"))]


def _unreadable_kind(weights: Json, storage: object) -> str | None:
    bits, size, block = (weights.get(key) for key in ("num_bits", "group_size", "block_structure"))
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
        return _UNCOMPRESSED
    return None if storage in _READABLE_STORAGE else "weights in an unknown packing"


def _integer_groups(own: Json, storage: object) -> Groups | str:
    """Or what to call the weights, if they cannot be read."""
    weights, inputs = own["weights"], as_object(own.get("input_activations") or {}, "activations")
    bits, size = weights.get("num_bits"), weights.get("group_size") or WHOLE_ROW
    if obstacle := integer_obstacle(bits, size):
        return obstacle
    if block := weights.get("block_structure"):
        return f"INT4 weights in blocks of {block}"
    if inputs:
        return f"INT4 weights for quantized activations, W4A{inputs.get('num_bits')}"
    if storage == "dense":
        return _UNCOMPRESSED
    if storage not in (PACK_QUANTIZED, "mixed-precision"):
        return "INT4 weights in another packing"
    has_index = weights.get("actorder") in (True, "group", "dynamic")
    return Groups(size, weights.get("symmetric") is not False, has_index)


def whole_refusal(marker: Json) -> str | None:
    """These change weights that have no scale too."""
    if marker.get("transform_config"):
        return unreadable("rotated weights", "transform_config is set")
    sparsity = as_object(marker.get("sparsity_config") or {}, "sparsity_config")
    if (storage := sparsity.get("format", "dense")) != "dense":
        return unreadable("sparse weights", f"{COMPRESSED_TENSORS}' format {storage!r}")
    return None


def of_compressed_tensors(marker: Json) -> Iterator[Scheme]:
    for name, own in as_object(marker.get("config_groups") or {}, "config_groups").items():
        if as_object(own, name).get("weights") is None:  # it quantizes activations or a cache
            continue
        weights = as_object(own["weights"], f"weights in {name}")
        storage = own.get("format") or marker.get("format")
        is_integer = weights.get("type") == "int"
        found = _integer_groups(own, storage) if is_integer else _unreadable_kind(weights, storage)
        groups, kind = (found, None) if isinstance(found, Groups) else (None, found)
        refusal = kind and unreadable(kind, f"{COMPRESSED_TENSORS}' format {storage!r} in {name}")
        block = _BLOCKS.get(str(weights.get("block_structure") or [1, weights.get("group_size")]))
        for target in map(str, own.get("targets") or [""]):
            is_class = target[:1].isupper() and "." not in target  # A file records no classes.
            yield Scheme("" if is_class else target, block, refusal, groups)


def _of_algorithm(target: str, entry: Json) -> Scheme:
    algorithm, size = str(entry.get("quant_algo")).upper(), entry.get("group_size")
    if algorithm not in _ALGORITHMS:
        kind = _UNREADABLE.get(algorithm, f"{algorithm} weights")
    elif (wanted := _ALGORITHMS[algorithm]) and size not in (None, wanted):
        kind = f"{algorithm} weights in groups of {size}"
    else:
        return Scheme(target, (wanted, wanted) if wanted == 128 else None)
    evidence = f"ModelOpt's quant_algo is {entry.get('quant_algo')!r}"
    return Scheme(target, refusal=unreadable(kind, evidence))


def of_modelopt(marker: Json) -> list[Scheme]:
    if marker.get("quant_algo") != "MIXED_PRECISION":
        # It is None if only the cache is quantized.
        return [] if marker.get("quant_algo") is None else [_of_algorithm("", marker)]
    layers = as_object(marker.get("quantized_layers", {}), "quantized_layers")
    return [
        _of_algorithm(n, as_object(own, f"{n} in quantized_layers")) for n, own in layers.items()
    ]


def unknown_orders(checkpoint: Checkpoint) -> list[Scheme]:
    """For ModelOpt's export to a single file, which swizzles on request and does not record it."""
    tensors, found = checkpoint.tensors, []
    for name, parts in group(checkpoint).items():
        *leading, width = tensors[parts.data].shape
        if leading and parts.global_scale in tensors and (scale := tensors.get(parts.scale)):
            evidence = f"ModelOpt's single-file export does not say if {parts.scale} is swizzled"
            if scale.shape == FORMATS["nvfp4"].scale_shape((*leading, 2 * width), swizzled=True):
                refusal = unreadable("NVFP4 scales in an unknown order", evidence)
                found.append(Scheme(layer_of(name), refusal=refusal))
    return found
