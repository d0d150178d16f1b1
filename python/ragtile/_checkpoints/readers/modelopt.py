"""The marker of NVIDIA's Model Optimizer."""

from ragtile._checkpoints import layout
from ragtile._checkpoints.files import Checkpoint, Json, as_object
from ragtile._checkpoints.readers.common import Scheme, layer_of, unreadable
from ragtile._checkpoints.readers.parts import group
from ragtile._checkpoints.readers.refusals import SMOOTHED
from ragtile._tensor.formats import FORMATS

NAME = "modelopt"
MARKER_FILE = layout.MODELOPT_CONFIG
# Each algorithm that can be read, with its group size if it has one.
_GROUP_SIZES = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN")),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), 128),
    **dict.fromkeys(("MXFP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"), 32),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), 16),
}
_UNREADABLE = {
    **dict.fromkeys(("W4A16_AWQ", "W4A8_AWQ"), "INT4 weights"),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), "INT8 weights"),
    **dict.fromkeys(("NVFP4_AWQ", "NVFP4_SVD"), SMOOTHED),
}


def _scheme(target: str, entry: Json) -> Scheme:
    algorithm, size = str(entry.get("quant_algo")).upper(), entry.get("group_size")
    if algorithm not in _GROUP_SIZES:
        kind = _UNREADABLE.get(algorithm, f"{algorithm} weights")
    elif (wanted := _GROUP_SIZES[algorithm]) and size not in (None, wanted):
        kind = f"{algorithm} weights in groups of {size}"
    else:
        return Scheme(target, (wanted, wanted) if wanted == 128 else None)
    evidence = f"ModelOpt's quant_algo is {entry.get('quant_algo')!r}"
    return Scheme(target, refusal=unreadable(kind, evidence))


def schemes(marker: Json) -> list[Scheme]:
    if marker.get("quant_algo") != "MIXED_PRECISION":
        # It is None if only the cache is quantized.
        return [] if marker.get("quant_algo") is None else [_scheme("", marker)]
    layers = as_object(marker.get("quantized_layers", {}), "quantized_layers")
    return [_scheme(n, as_object(own, f"{n} in quantized_layers")) for n, own in layers.items()]


def unknown_orders(checkpoint: Checkpoint) -> list[Scheme]:
    """For the export to a single file, which swizzles on request and does not record it."""
    tensors, found = checkpoint.tensors, []
    for name, parts in group(checkpoint).items():
        *leading, width = tensors[parts.data].shape
        if leading and parts.global_scale in tensors and (scale := tensors.get(parts.scale)):
            evidence = f"ModelOpt's single-file export does not say if {parts.scale} is swizzled"
            if scale.shape == FORMATS["nvfp4"].scale_shape((*leading, 2 * width), swizzled=True):
                refusal = unreadable("NVFP4 scales in an unknown order", evidence)
                found.append(Scheme(layer_of(name), refusal=refusal))
    return found
