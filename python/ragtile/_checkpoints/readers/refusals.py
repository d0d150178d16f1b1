"""Names the quantized weights that cannot be read, so that none is returned as a plain tensor."""

from collections.abc import Collection

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.layout import Json
from ragtile._checkpoints.readers import parts
from ragtile._checkpoints.readers.common import (
    dtype_of,
    holds_codes,
    is_layer_weight,
    layer_of,
    unreadable,
)

SMOOTHED = "smoothed weights"
_LIKE_GPTQ = ("qweight", "qzeros")
# The last words of the names that only one family of writers uses.
_FOREIGN_PARTS = {
    "bitsandbytes__nf4": "NF4 weights from bitsandbytes",
    "bitsandbytes__fp4": "FP4 weights from bitsandbytes",
    "SCB": "INT8 weights from bitsandbytes",
    **dict.fromkeys(("pre_quant_scale", "_pre_quant_scale"), SMOOTHED),
    **dict.fromkeys(("svdquant_lora_a", "wscales"), "SVDQuant weights"),
    "qscale_weight": "FP8 weights from Mistral with no marker",
    "_weight_qdata": "weights from torchao",
    "weight_zero_point": "weights with zero points",
    "weight_g_idx": "weights with reordered columns",
}
# An ordinary parameter could have these names too, so they count only where they hold codes.
_FOREIGN_DATA = {
    **dict.fromkeys(
        _LIKE_GPTQ, "INT4 or other integer weights from GPTQ or AWQ, without their marker"
    ),
    "W_q": "integer weights from HQQ",
    **dict.fromkeys(("q_weight", "trellis"), "weights from ExLlama"),
}
# What follows a weight's name in the names of its parts and of its data.
_PART_SUFFIXES = (
    *(*parts.SCALES, *parts.GLOBAL_SCALES, "_packed", "_zero_point"),
    *(".scales", ".scale", ".blocks", "._scale"),
)
_DATA_SUFFIXES = ("", "_packed", "_blocks", ".blocks")


def _foreign_kind(checkpoint: Checkpoint, name: str) -> str | None:
    owner, _, last = name.rpartition(".")
    if last in ("absmax", "quant_state") and (
        is_layer_weight(owner) or holds_codes(checkpoint, owner)
    ):
        return "NF4 or FP4 weights from bitsandbytes"
    if last == "weight_packed" and dtype_of(checkpoint, name) == "I32":
        return "INT4 or other integer weights that are pack-quantized, without their marker"
    if last == "scales" and dtype_of(checkpoint, f"{owner}.weight") == "U32":
        return "INT4 or other packed weights from MLX"
    if last == "codebooks" and holds_codes(checkpoint, f"{owner}.codes"):
        return "codebook weights from AQLM"
    if last == "_data" and is_layer_weight(owner):
        return "weights from Quanto"
    return _FOREIGN_DATA.get(last) if holds_codes(checkpoint, name) else None


def foreign(checkpoint: Checkpoint, names: Collection[str]) -> dict[str, str]:
    """The weights that have parts of a writer whom ragtile does not read, each with its refusal."""
    # The names that only one family uses come first, because they give the more exact answer.
    kinds = [(name, _FOREIGN_PARTS.get(name.rpartition(".")[2])) for name in names]
    kinds += [(name, _foreign_kind(checkpoint, name)) for name in names]
    found: dict[str, str] = {}
    for name, kind in kinds:
        if kind:
            found.setdefault(weight_beside(checkpoint, name), unreadable(kind, f"it has {name}"))
    return found


def weight_beside(checkpoint: Checkpoint, name: str) -> str:
    """The weight that a tensor is nested under, or else that of its layer."""
    owner, _, last = name.replace(".quant_state.", ".").rpartition(".")
    is_nested = is_layer_weight(owner) or holds_codes(checkpoint, owner)
    return owner if is_nested else name.removesuffix(last) + "weight"


def unknown_method(checkpoint: Checkpoint, marker: Json) -> str:
    """The refusal of a marker that no reader knows, with the best name that can be found."""
    method = marker.get("quant_method")
    evidence = f"quant_method is {method!r}"
    # Other methods, such as ParoQuant, use GPTQ's names for weights that mean something else.
    others = [name for name in checkpoint.tensors if name.rpartition(".")[2] not in _LIKE_GPTQ]
    if found := foreign(checkpoint, others):
        return next(iter(found.values()))
    if method is None:
        evidence = "it has quantization_config, but no quant_method"
    return unreadable(f"weights quantized by {method or 'an unknown method'}", evidence)


def owner_of(checkpoint: Checkpoint, name: str, quantized: Collection[str]) -> str | None:
    """The quantized weight that `name` is a part of, in any convention."""
    for suffix in _PART_SUFFIXES:
        if (weight := name.removesuffix(suffix)) == name:
            continue
        if is_layer_weight(weight):
            return weight
        # A matrix called `logit` that has been read may have an unrelated `logit_scale`.
        if weight in quantized and suffix == "_scale":
            continue
        if any(holds_codes(checkpoint, weight + data) for data in _DATA_SUFFIXES):
            return weight
    last = name.rpartition(".")[2]
    weight = name.removesuffix(last) + "weight"
    if last in (*parts.LAYER_SCALES, "scales") and weight not in quantized:
        return weight if holds_codes(checkpoint, weight) else None
    # Variants of GPTQ and AWQ keep a rotation or a correction beside the usual parts.
    if f"{layer_of(name)}.qweight" in checkpoint.tensors and not last.endswith(("bias", "_scale")):
        return weight
    if name.endswith("proj_blocks") and holds_codes(checkpoint, name):
        return name.removesuffix("_blocks")
    return None
