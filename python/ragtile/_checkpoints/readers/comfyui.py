"""ComfyUI's convention: padded data, swizzled scales, and a marker for each layer."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ragtile._checkpoints.files import Checkpoint, Json, as_object, parse_object
from ragtile._checkpoints.readers.common import Readers, Take, layer_of, stems
from ragtile._checkpoints.readers.refusals import unreadable
from ragtile._checkpoints.readers.scales import fp8
from ragtile._tensor.checks import check_tensor
from ragtile._tensor.formats import FORMATS, FP8_128X128, round_up
from ragtile._tensor.quantized import Quantized, is_per_tensor

MARKER = ".comfy_quant"
HEADER_MARKER = "_quantization_metadata"
_OLD_MARKER, _OLD_SCALE = "scaled_fp8", ".scale_weight"
_PREFIXES = ("model.diffusion_model.", "model.model.", "net.", "model.")
_FORMATS = ("mxfp8", "nvfp4", "float8_e4m3fn")
_UNREADABLE = {
    "float8_e5m2": "FP8 weights in E5M2",
    "int8_tensorwise": "INT8 weights",
    "convrot_w4a4": "rotated INT4 weights",
}


def padded_data_shape(shape: Sequence[int], format: str) -> tuple[int, ...]:
    spec = FORMATS[format]
    return spec.data_shape([round_up(size, spec.block_columns) for size in shape])


def layout(format: str) -> dict[str, str]:
    order = "high_first" if format == "nvfp4" else "low_first"
    return {"scale_layout": "swizzled", "nibble_order": order}


def _fp8(data: Tensor, scales: Tensor) -> Quantized:
    """Release 0.1 promises `fp8_128x128` for ComfyUI's FP8 with one scale."""
    q = fp8(data, scales)
    if not is_per_tensor(q):
        return q
    blocks = FORMATS[FP8_128X128].scale_shape(q.shape, swizzled=False)
    return Quantized(data, q.scales.expand(blocks).contiguous(), FP8_128X128)


def _read(layer: Json, take: Take, name: str) -> Quantized:
    with suppress(KeyError):  # it may be in the header
        take(layer_of(name) + MARKER)
    format, data, scales = layer["format"], take(name), take(f"{name}_scale")
    if format != "nvfp4" and data.dtype == torch.uint8:  # older files store FP8 as bytes
        data = data.view(torch.float8_e4m3fn)
    if format == "float8_e4m3fn":
        return _fp8(data, scales)

    spec = FORMATS[format]
    check_tensor("its scale", scales, (torch.uint8, spec.scale_dtype))
    match shape := layer.get("orig_shape"):
        case [int(), int()] if padded_data_shape(shape, format) == data.shape:
            rows, columns = spec.data_shape(shape)
            data = data[:rows, :columns]
        case _ if shape is not None:
            raise ValueError(f"orig_shape is {shape}, but the data has shape {list(data.shape)}")
    return Quantized(
        data,
        scales.view(spec.scale_dtype),
        format,
        global_scale=take(f"{name}_scale_2") if format == "nvfp4" else None,
        shape=shape,
        **layout(format),
    )


def _read_scaled_fp8(marker: str | None, take: Take, name: str) -> Quantized:
    if marker:
        take(marker)
    return _fp8(take(name), take(layer_of(name) + _OLD_SCALE))


def _scaled_fp8_readers(checkpoint: Checkpoint) -> Readers:
    """The older convention: one tensor marks all the layers that share its prefix."""
    found = {}
    layers = stems(checkpoint.tensors, _OLD_SCALE)
    for prefix in stems(checkpoint.tensors, _OLD_MARKER):
        for number, layer in enumerate(layer for layer in layers if layer.startswith(prefix)):
            # The first layer takes the marker, so that it is not left among the plain tensors.
            marker = None if number else prefix + _OLD_MARKER
            found[f"{layer}.weight"] = partial(_read_scaled_fp8, marker)
    return found


def _stored_layer(checkpoint: Checkpoint, layer: str) -> str:
    """ComfyUI also applies the header's markers after it strips the model's prefix."""
    stored = (prefix + layer for prefix in ("", *_PREFIXES))
    return next((name for name in stored if f"{name}.weight_scale" in checkpoint.tensors), layer)


def _marked_layers(checkpoint: Checkpoint) -> dict[str, Json]:
    """The header's markers win, as they do in ComfyUI."""
    layers = {}
    for layer in stems(checkpoint.tensors, MARKER):
        text = checkpoint.read(layer + MARKER)
        check_tensor(layer + MARKER, text, (torch.uint8,))
        layers[layer] = parse_object(text.numpy().tobytes(), layer + MARKER)
    for metadata in checkpoint.metadata.values():
        if HEADER_MARKER in metadata:
            header = parse_object(metadata[HEADER_MARKER], HEADER_MARKER)
            for layer, entry in as_object(header.get("layers"), f"{HEADER_MARKER}.layers").items():
                marker = as_object(entry, f"{layer} in {HEADER_MARKER}")
                layers[_stored_layer(checkpoint, layer)] = marker
    return layers


def readers(checkpoint: Checkpoint) -> Readers:
    """Empty unless the checkpoint has ComfyUI's markers."""
    found = dict(_scaled_fp8_readers(checkpoint))
    for layer, entry in _marked_layers(checkpoint).items():
        if (format := entry.get("format")) not in _FORMATS:
            kind = _UNREADABLE.get(str(format), "weights in an unknown format")
            raise unreadable(checkpoint, kind, f"ComfyUI's format is {format!r} for {layer}")
        found[f"{layer}.weight"] = partial(_read, entry)
    return found
