"""Tells from a folder's file names and JSON files which of them hold the model."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import Any

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
INT4_CONFIGS = ("quantize_config.json", "quant_config.json", "quantization_config.json")
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PIPELINE_INDEX = "model_index.json"

# A variant, such as `.fp16`, comes after `.index` or, from older diffusers, before it.
_ANY_INDEX = r"[^.].*\.safetensors(\.\w+)?\.index(\.\w+)?\.json"
_USUAL_FILE = r"(diffusion_pytorch_)?model(\.\w+)?\.safetensors"
# The usual names win, in transformers' order. A variant is a second copy, so it comes after them.
_ENTRY_POINTS = (
    re.escape(WEIGHTS),
    re.escape(INDEX),
    r"[^.].*\.safetensors\.index\.json",
    r"diffusion_pytorch_model\.safetensors",
    _ANY_INDEX,
    _USUAL_FILE,
    r"(?i)[^.].*\.safetensors",
)
_OTHER_FORMATS = re.compile(
    r".*\.(bin|ckpt|gguf|h5|mlmodel|msgpack|nemo|onnx|onnx_data(_\d+)?|ot|pt|pth|tflite)"
    r"(\.index(\.\w+)?\.json)?"
)

Json = dict[str, Any]


def as_object(value: object, origin: object) -> Json:
    if not isinstance(value, dict):
        raise ValueError(f"{origin} must be a JSON object")
    return value


def parse_object(text: str | bytes, origin: object) -> Json:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from None
    return as_object(value, origin)


def is_present(path: Path) -> bool:
    """A broken link counts, so that it is an error, unless a save that was killed left it."""
    is_link = path.is_symlink()
    return path.exists() or (is_link and not str(path.readlink()).startswith(".partial-"))


def read_optional_object(path: Path) -> Json:
    return parse_object(path.read_bytes(), path) if is_present(path) else {}


def is_index(name: str) -> bool:
    return bool(re.fullmatch(_ANY_INDEX, name))


def is_safetensors(name: str) -> bool:
    return name.lower().endswith(".safetensors")


def is_usual_file(name: str) -> bool:
    """Whether transformers or diffusers gives this name to a whole model's weights."""
    return bool(re.fullmatch(_USUAL_FILE, name))


def is_numbered_shard(name: str) -> bool:
    """Whether the name says that this is one file of several."""
    number = re.search(r"-\d+-of-(\d+)", name)
    return number is not None and int(number[1]) > 1


def is_other_format(name: str) -> bool:
    """Whether this holds weights, or their index, in a format that is never read."""
    return bool(_OTHER_FORMATS.fullmatch(name))


def holds_weights(name: str) -> bool:
    return is_safetensors(name) or is_index(name) or is_other_format(name)


def entry_points(names: Collection[str]) -> list[str]:
    """Among one folder's files, those with the best claim to be its index or its only weights."""
    for pattern in _ENTRY_POINTS:
        if found := sorted(name for name in names if re.fullmatch(pattern, name)):
            return found
    return []


def entry_point(folder: object, names: Collection[str], nested: Iterable[PurePath]) -> str:
    """The index, or the only file of weights. `nested` is read only to explain a failure."""
    found = entry_points(names)
    listing = ", ".join(found)
    if any(map(is_numbered_shard, found)):
        raise ValueError(f"{folder} has no single index that says how to read {listing}")
    if len(found) > 1:
        raise ValueError(f"{folder} has several sets of weights, so name one file of {listing}")
    if found:
        return found[0]
    nested = list(nested)
    if below := sorted({str(path.parent) for path in nested if is_safetensors(path.name)}):
        raise FileNotFoundError(
            f"{folder} has safetensors files only in sub-folders, so name one of {', '.join(below)}"
        )
    cause = "pickles are never loaded"
    if any(str(name).lower().endswith(".gguf") for name in (*names, *nested)):
        cause = "its weights are GGUF, which ragtile does not read"
    elif ADAPTER_CONFIG in names:
        cause = f"it is a PEFT adapter, and {cause}"
    raise FileNotFoundError(f"{folder} has no safetensors file; {cause}")


def weight_map(index: Path) -> dict[str, str]:
    listing = parse_object(index.read_bytes(), index)
    shards = as_object(listing.get("weight_map"), f"weight_map in {index}")
    if not shards:
        raise ValueError(f"{index} lists no tensors")
    for shard in shards.values():
        if not isinstance(shard, str) or "/" in shard or not shard.endswith(".safetensors"):
            raise ValueError(
                f"{index} names the shard {shard!r}; it must be a .safetensors file in that folder"
            )
    return shards


def components(folder: Path) -> list[str]:
    """The sub-folders that a diffusers pipeline uses. Any other folder has none."""
    listing = read_optional_object(folder / PIPELINE_INDEX)
    # A component is listed as [library, class], or as [null, null] if the pipeline lacks it.
    return [name for name, kind in listing.items() if isinstance(kind, list) and any(kind)]


def denoiser(folder: Path) -> str:
    """The sub-folder of a pipeline's main model, or "" for any other folder."""
    listed = components(folder)
    return next((name for name in ("transformer", "unet") if name in listed), "")
