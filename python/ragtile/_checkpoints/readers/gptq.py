"""The markers of GPTQ, and of AWQ and AutoRound, whose tensors have the same names."""

import re
from collections.abc import Iterator

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.entries import KEY
from ragtile._checkpoints.files.layout import INT4_CONFIGS, Json, as_object, read_optional_object
from ragtile._checkpoints.readers.common import (
    Groups,
    Scheme,
    holds_codes,
    integer_obstacle,
    stems,
    unreadable,
)
from ragtile._checkpoints.readers.packings import Int4Packing
from ragtile._checkpoints.readers.refusals import SMOOTHED
from ragtile._tensor.checks import check_choice

WRITERS = {"gptq": "GPTQ", "awq": "AWQ", "auto-round": "AutoRound"}
_SYNONYMS = {
    "w_bit": "bits",
    "q_group_size": "group_size",
    **dict.fromkeys(("checkpoint_format", "version"), "format"),
}
_DECISIVE = ("bits", "group_size", "format", "packing_format")
_ROTATIONS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config")
_AUTO_ROUND_PACKINGS: dict[str, Int4Packing] = {
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq_borrowed"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}


def _in_usual_words(entries: Json) -> Json:
    found = {key: value for key, value in entries.items() if value is not None}
    if "method" in found or found.keys() & {"w_bit", "q_group_size"}:
        found.setdefault("quant_method", found.get("method", "awq"))
    found |= {usual: found[key] for key, usual in _SYNONYMS.items() if key in found}
    if "zero_point" in found:
        found["sym"] = not found["zero_point"]
    if found.get("is_marlin_format"):
        found["format"] = "marlin"
    for key in found.keys() & {"bits", "group_size"}:
        if re.fullmatch(r"-?\d+(\.0)?", str(found[key])):
            found[key] = int(float(found[key]))
    for key in found.keys() & {"quant_method", "format"}:
        found[key] = str(found[key]).lower().removeprefix("intel/")
    return found


def completed(checkpoint: Checkpoint, marker: Json | None) -> Json | None:
    """`marker` with what these writers keep in files of their own, if one of them wrote it."""
    found, origin = _in_usual_words(marker or {}), KEY
    if found.get("quant_method", "gptq") not in WRITERS:
        return None
    # Such a file outlives its weights when another model is saved over them.
    has_codes = any(holds_codes(checkpoint, name) for name in checkpoint.tensors)
    for name in INT4_CONFIGS if has_codes else ():
        own = _in_usual_words(read_optional_object(checkpoint.folder / name))
        if len({each["quant_method"] for each in (own, found) if "quant_method" in each}) > 1:
            continue  # AutoRound's models are often given GPTQ's marker, and keep their own file.
        for key in (key for key in _DECISIVE if key in own and key in found):
            if own[key] != found[key]:
                raise ValueError(
                    f"{key} is {found[key]!r} in {origin}, but {own[key]!r} in "
                    f"{checkpoint.folder / name}; correct the one that is wrong"
                )
        found, origin = own | found, origin if found else name
    if found.keys() >= {"bits", "group_size"} and stems(checkpoint.tensors, ".qweight"):
        is_awq = "zero_point" in found or str(found.get("format")).startswith("gem")
        found.setdefault("quant_method", "awq" if is_awq else "gptq")
    return found if found.get("quant_method") in WRITERS else None


def _stated_packing(marker: Json) -> tuple[object, Int4Packing | None]:
    """As the marker calls it, and as we do if it can be read."""
    if marker["quant_method"] == "auto-round":
        stated = str(marker.get("packing_format", marker.get("backend", "auto")))
        # A third word names a kernel.
        return stated, _AUTO_ROUND_PACKINGS.get(":".join(stated.split(":")[:2]))
    if marker["quant_method"] == "awq":
        stated = "llm-awq" if marker.get("backend") == "llm-awq" else marker.get("format", "gemm")
        return stated, "awq" if stated == "gemm" else None
    if (stated := marker.get("format", "gptq")) != "gptq":
        return stated, "gptq_v2" if stated == "gptq_v2" else None
    writer = f"{marker.get('meta')} {marker.get('provider')}"
    return stated, "gptq_borrowed" if re.search("gptqmodel|auto-round", writer) else "gptq"


def _packing_refusal(marker: Json) -> str | None:
    stated, packing = _stated_packing(marker)
    kind = f"weights from {WRITERS[marker['quant_method']]} in the packing {stated!r}"
    return None if packing else unreadable(kind, "it reads 'gptq', 'gptq_v2' and AWQ's 'gemm'")


def int4_packing(config: Json) -> Int4Packing:
    """That of a `quantization_config`. Raises `ValueError` if ragtile cannot unpack it."""
    marker = _in_usual_words(config)
    if (method := marker.get("quant_method")) == "compressed-tensors":
        return "compressed-tensors"
    check_choice("quant_method", method, ("compressed-tensors", *WRITERS))
    if (packing := _stated_packing(marker)[1]) is None:
        raise ValueError(f"the checkpoint {_packing_refusal(marker)}")
    return packing


def whole_refusal(checkpoint: Checkpoint, marker: Json) -> str | None:
    writer = WRITERS[marker["quant_method"]]
    if refusal := _packing_refusal(marker):
        return refusal
    if rotation := next(filter(marker.get, _ROTATIONS), None):
        return unreadable(f"rotated weights from {writer}", f"{rotation} is set")
    # In some models, AWQ divides an activation function's result by scales of its own.
    for layer in stems(checkpoint.tensors, ".scales") if writer == "AWQ" else ():
        if len(checkpoint.tensors[f"{layer}.scales"].shape) == 1:
            return unreadable(f"{SMOOTHED} from {writer}", f"it has {layer}.scales")
    return None


def _scheme(target: str, entry: Json) -> Scheme:
    bits, size, numbers = entry.get("bits", 4), entry.get("group_size", 128), entry.get("data_type")
    if not str(numbers or "int").startswith("int"):
        kind, evidence = f"{bits}-bit weights of type {numbers!r}", f"data_type is {numbers!r}"
    elif entry.get("activation") or entry.get("act_bits", 16) not in (16, 32):
        key = "activation" if entry.get("activation") else "act_bits"
        kind, evidence = f"INT{bits} weights for quantized activations", f"{key} is {entry[key]!r}"
    elif obstacle := integer_obstacle(bits, size):
        kind, evidence = obstacle, f"bits is {bits!r} and group_size is {size!r}"
    else:
        has_index = bool(entry.get("desc_act")) and not entry.get("static_groups")
        return Scheme(target, groups=Groups(size, entry.get("sym") is True, has_index))
    evidence += f" for {target.removeprefix('re:')}" if target else ""
    writer = WRITERS[entry["quant_method"]]
    return Scheme(target, refusal=unreadable(f"{kind} from {writer}", evidence))


def schemes(marker: Json) -> Iterator[Scheme]:
    """A layer that was left in 16 bits needs none, because it has a plain `weight`."""
    yield _scheme("", marker)
    overrides = {}
    for key, own in as_object(marker.get("dynamic") or {}, "dynamic").items():
        if not key.startswith("-:"):
            overrides["re:" + key.removeprefix("+:")] = own
    for key, own in as_object(marker.get("extra_config") or {}, "extra_config").items():
        overrides[key if re.fullmatch(r"[\w.]+", key) else f"re:.*?(?:{key})"] = own
    for target, own in overrides.items():
        entry = marker | _in_usual_words(as_object(own, f"the entry for {target}"))
        if entry.get("bits") not in (16, 32):
            yield _scheme(target, entry)
