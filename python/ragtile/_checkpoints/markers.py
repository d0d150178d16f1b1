"""Finds the marker that says how a checkpoint is quantized."""

from collections.abc import Iterable

from ragtile._checkpoints.files import (
    Checkpoint,
    Json,
    as_object,
    parse_object,
    read_optional_object,
)
from ragtile._checkpoints.readers import (
    comfyui,
    compressed_tensors,
    deepseek,
    gpt_oss,
    modelopt,
)
from ragtile._checkpoints.readers.common import Readers
from ragtile._checks import check_choice

KEY = "quantization_config"
_METHODS = {
    "fp8": deepseek.readers,
    "compressed-tensors": compressed_tensors.readers,
    "modelopt": modelopt.readers,
    "mxfp4": gpt_oss.readers,
}
_PARTS = (
    *("weight_scale", "weight_scale_2", "_scale_inv", "weight_global_scale", ".scale_weight"),
    *("weight_packed", "weight_zero_point", "weight_g_idx", ".qweight", ".comfy_quant"),
    *("proj_blocks", "proj_scales", "weight.blocks"),
)


def first_quantized_part(names: Iterable[str]) -> str | None:
    """A name that only quantized checkpoints have. It does not tell which convention they use."""
    return next((name for name in names if name.endswith(_PARTS)), None)


def quantization_config(checkpoint: Checkpoint) -> Json | None:
    for shard, metadata in checkpoint.metadata.items():
        if KEY in metadata:
            return parse_object(metadata[KEY], f"{KEY} in {shard}")
    for config in (checkpoint.config, checkpoint.config.get("text_config")):
        if isinstance(config, dict) and config.get(KEY):
            return as_object(config[KEY], KEY)
    if exported := read_optional_object(checkpoint.folder / modelopt.MARKER_FILE):
        details = as_object(exported.get("quantization"), f"quantization in {modelopt.MARKER_FILE}")
        return details | {"quant_method": "modelopt"}
    return None


def readers(checkpoint: Checkpoint) -> Readers:
    """Markers inside the files come first: a config.json beside them may be another model's."""
    if marked_layers := comfyui.readers(checkpoint):
        return marked_layers
    marker = quantization_config(checkpoint)
    if marker is None:
        return {}
    check_choice("quant_method", marker.get("quant_method"), _METHODS)
    found = _METHODS[marker["quant_method"]](marker, checkpoint.tensors)
    for name, stored in checkpoint.tensors.items():
        if name.endswith("weight") and stored.dtype in ("F8_E4M3", "U8") and name not in found:
            raise ValueError(f"{checkpoint.path} lacks a scale of the quantized {name}")
    return found
