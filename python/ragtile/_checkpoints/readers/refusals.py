"""Names the quantized weights that cannot be read, so that none is returned as a plain tensor."""

from collections.abc import Collection, Iterable

from ragtile._checkpoints.files import Checkpoint, Json
from ragtile._checkpoints.readers.common import dtype_of, holds_codes, is_layer_weight

SMOOTHED = "smoothed weights"
_INTEGER_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "auto-round": "AutoRound"}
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
    **dict.fromkeys(("qweight", "qzeros"), "INT4 or other integer weights from GPTQ or AWQ"),
    "W_q": "integer weights from HQQ",
    **dict.fromkeys(("q_weight", "trellis"), "weights from ExLlama"),
}
# What follows a weight's name in the names of its parts and of its data, or its layer's name.
_WEIGHT_SUFFIXES = (
    *("_scale", "_scale_2", "_scale_inv", "_global_scale", "_weight_scale", "_weight_scale_2"),
    *("_scales", "_packed", "_zero_point", ".scales", ".scale", ".blocks", "._scale"),
)
_DATA_SUFFIXES = ("", "_packed", "_blocks", ".blocks")
_LAYER_PARTS = ("scale", "scales", "scale_weight")


def unreadable(checkpoint: Checkpoint, kind: str, evidence: str) -> ValueError:
    return ValueError(f"{checkpoint.path} has {kind}, which ragtile cannot read ({evidence})")


def _foreign_kind(checkpoint: Checkpoint, name: str) -> str | None:
    owner, _, last = name.rpartition(".")
    if last in ("absmax", "quant_state") and (
        is_layer_weight(owner) or holds_codes(checkpoint, owner)
    ):
        return "NF4 or FP4 weights from bitsandbytes"
    if last == "weight_packed" and dtype_of(checkpoint, name) == "I32":
        return "INT4 or other integer weights that are pack-quantized"
    if last == "scales" and dtype_of(checkpoint, f"{owner}.weight") == "U32":
        return "INT4 or other packed weights from MLX"
    if last == "codebooks" and holds_codes(checkpoint, f"{owner}.codes"):
        return "codebook weights from AQLM"
    if last == "_data" and is_layer_weight(owner):
        return "weights from Quanto"
    return _FOREIGN_DATA.get(last) if holds_codes(checkpoint, name) else None


def _check_foreign(checkpoint: Checkpoint, names: Collection[str]) -> None:
    """The names that only one family uses come first, because they give the more exact answer."""
    for name in names:
        if kind := _FOREIGN_PARTS.get(name.rpartition(".")[2]):
            raise unreadable(checkpoint, kind, f"it has {name}")
    for name in names:
        if kind := _foreign_kind(checkpoint, name):
            raise unreadable(checkpoint, kind, f"it has {name}")


def unknown_method(checkpoint: Checkpoint, marker: Json) -> ValueError:
    """The error for a marker that no reader knows, with the best name that can be found."""
    method = marker.get("quant_method")
    evidence = f"quant_method is {method!r}"
    if isinstance(method, str) and method in _INTEGER_METHODS:
        bits = marker.get("bits", marker.get("w_bit", 4))
        return unreadable(
            checkpoint, f"INT{bits} weights from {_INTEGER_METHODS[method]}", evidence
        )
    _check_foreign(checkpoint, checkpoint.tensors)
    if method is None:
        evidence = "it has quantization_config, but no quant_method"
        return unreadable(checkpoint, "weights quantized by an unknown method", evidence)
    return unreadable(checkpoint, f"weights quantized by {method}", evidence)


def check_scaled(checkpoint: Checkpoint, names: Iterable[str], found: Collection[str]) -> None:
    """Each matrix or stack among `names` is quantized, so it must be among the weights found."""
    for name in names:
        if name not in found and holds_codes(checkpoint, name):
            raise ValueError(f"{checkpoint.path} lacks a scale of the quantized {name}")


def _owner(checkpoint: Checkpoint, name: str, quantized: Collection[str]) -> str | None:
    """The quantized weight that `name` is a part of, in any convention."""
    for suffix in _WEIGHT_SUFFIXES:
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
    if last in _LAYER_PARTS and weight not in quantized and holds_codes(checkpoint, weight):
        return weight
    if name.endswith("proj_blocks") and holds_codes(checkpoint, name):
        return name.removesuffix("_blocks")
    return None


def check_plain(checkpoint: Checkpoint, names: Collection[str], quantized: Collection[str]) -> None:
    """Refuses any part of a quantized weight among `names`, the tensors that no reader took."""
    _check_foreign(checkpoint, names)
    for name in names:
        if weight := _owner(checkpoint, name, quantized):
            is_integer = dtype_of(checkpoint, weight) == "I8"
            raise ValueError(
                f"{name} in {checkpoint.path} is a part of the quantized {weight}"
                f"{', which is stored as INT8' if is_integer else ''}, "
                "but no marker says how to read it"
            )
