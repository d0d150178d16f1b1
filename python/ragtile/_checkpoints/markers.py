"""Finds the marker that says how a checkpoint is quantized."""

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
    refusals,
)
from ragtile._checkpoints.readers.common import Readers

KEY = "quantization_config"
_METHODS = {
    "fp8": deepseek.readers,
    "mxfp8": deepseek.readers,
    compressed_tensors.NAME: compressed_tensors.readers,
    modelopt.NAME: modelopt.readers,
    "mxfp4": gpt_oss.readers,
}


def _in_header(checkpoint: Checkpoint) -> Json | None:
    for shard, metadata in checkpoint.metadata.items():
        if KEY in metadata:
            return parse_object(metadata[KEY], f"{KEY} in {shard}")
    return None


def _in_config(checkpoint: Checkpoint) -> Json | None:
    for config in (checkpoint.config, checkpoint.config.get("text_config")):
        if isinstance(config, dict) and config.get(KEY):
            return as_object(config[KEY], KEY)
    return None


def quantization_config(checkpoint: Checkpoint) -> Json | None:
    marker = _in_header(checkpoint)
    if marker is None:
        marker = _in_config(checkpoint)
    if marker is not None and "quant_method" in marker:
        return marker
    # Older releases of ModelOpt wrote no quant_method, and kept the details in their own file.
    if exported := read_optional_object(checkpoint.folder / modelopt.MARKER_FILE):
        details = as_object(exported.get("quantization"), f"quantization in {modelopt.MARKER_FILE}")
        return details | {"quant_method": modelopt.NAME}
    if marker is not None and marker.get("quant_library") == modelopt.NAME:
        return marker | {"quant_method": modelopt.NAME}
    return marker


def readers(checkpoint: Checkpoint) -> Readers:
    """Markers inside the files come first: a config.json beside them may be another model's."""
    header = _in_header(checkpoint) or {}
    # ModelOpt can add ComfyUI's marker to its own, but does not then use ComfyUI's nibble order.
    if header.get("quant_method") == modelopt.NAME and "producer" in header:
        modelopt.check_scale_order(checkpoint)
    elif marked_layers := comfyui.readers(checkpoint):
        return marked_layers
    marker = quantization_config(checkpoint)
    if marker is None:
        return {}
    method = marker.get("quant_method")
    if not isinstance(method, str) or method not in _METHODS:
        raise refusals.unknown_method(checkpoint, marker)
    found = _METHODS[method](marker, checkpoint)
    # Only with no marker can FP8 be a plain cast, which needs no scale.
    fp8 = (
        name
        for name, stored in checkpoint.tensors.items()
        if stored.dtype.startswith("F8") and name.endswith(("weight", "_proj"))
    )
    refusals.check_scaled(checkpoint, fp8, found)
    return found
