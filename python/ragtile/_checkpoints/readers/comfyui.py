"""ComfyUI's convention: padded data, swizzled scales, and a marker for each layer."""

from collections.abc import Sequence
from typing import Any

import torch

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.layout import Json, as_object, parse_object
from ragtile._checkpoints.readers.common import Scheme, Take, stems, unreadable
from ragtile._checkpoints.readers.parts import Parts
from ragtile._checkpoints.readers.scales import Pieces, fp8
from ragtile._tensor.checks import check_tensor
from ragtile._tensor.formats import FORMATS, FP8_128X128, round_up
from ragtile._tensor.quantized import Quantized, is_per_tensor

MARKER = ".comfy_quant"
HEADER_MARKER = "_quantization_metadata"
_OLD_MARKER = "scaled_fp8"
_PREFIXES = ("", "model.diffusion_model.", "model.model.", "net.", "model.")
_FORMATS = ("mxfp8", "nvfp4", "float8_e4m3fn")
_UNREADABLE = {
    "float8_e5m2": "FP8 weights in E5M2",
    "int8_tensorwise": "INT8 weights",
    "convrot_w4a4": "rotated INT4 weights",
}


def padded_data_shape(shape: Sequence[int], format: str) -> tuple[int, ...]:
    spec = FORMATS[format]
    return spec.data_shape([round_up(size, spec.block_columns) for size in shape])


def layout(format: str) -> dict[str, Any]:
    order = "high_first" if format == "nvfp4" else "low_first"
    return {"scale_layout": "swizzled", "nibble_order": order}


def read(layer: Json, parts: Parts, take: Take) -> Quantized:
    format, data, scales = layer["format"], take(parts.data), take(parts.scale)
    if format != "nvfp4" and data.dtype == torch.uint8:  # older files store FP8 as bytes
        data = data.view(torch.float8_e4m3fn)
    if format == "float8_e4m3fn":
        q = fp8(data, scales, (), Pieces())
        if not is_per_tensor(q):
            return q
        # Release 0.1 promises this format for ComfyUI's FP8 with one scale.
        blocks = FORMATS[FP8_128X128].scale_shape(q.shape, swizzled=False)
        return Quantized(data, q.scales.expand(blocks).contiguous(), FP8_128X128)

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
        global_scale=take(parts.global_scale) if format == "nvfp4" else None,
        shape=shape,
        **layout(format),
    )


def is_marker(name: str) -> bool:
    return name.endswith((MARKER, _OLD_MARKER))


def _stored_layer(checkpoint: Checkpoint, layer: str) -> str:
    """Tools add or strip the model's prefix, and leave the header as it was."""
    words = layer.split(".")
    names = (prefix + ".".join(words[n:]) for n in range(len(words)) for prefix in _PREFIXES)
    return next((name for name in names if f"{name}.weight_scale" in checkpoint.tensors), layer)


def marked_layers(checkpoint: Checkpoint) -> dict[str, Json]:
    """The header's markers win, as they do in ComfyUI."""
    # In the older convention, one tensor marks all the layers that share its prefix.
    prefixes = tuple(stems(checkpoint.tensors, _OLD_MARKER))
    scaled = stems(checkpoint.tensors, ".scale_weight")
    layers = {layer: {"format": "float8_e4m3fn"} for layer in scaled if layer.startswith(prefixes)}
    for layer in stems(checkpoint.tensors, MARKER):
        text = checkpoint.read(layer + MARKER)
        check_tensor(layer + MARKER, text, (torch.uint8,))
        layers[layer] = parse_object(text.numpy().tobytes(), layer + MARKER)
    for metadata in checkpoint.metadata.values():
        if HEADER_MARKER in metadata:
            header = parse_object(metadata[HEADER_MARKER], HEADER_MARKER)
            listed = as_object(header.get("layers"), f"{HEADER_MARKER}.layers")
            for layer, entry in listed.items():
                stored = _stored_layer(checkpoint, layer)
                marker = as_object(entry, f"{layer} in {HEADER_MARKER}")
                layers[layer if stored in listed else stored] = marker
    return layers


def scheme(layer: str, marker: Json) -> Scheme:
    if (format := marker.get("format")) in _FORMATS:
        return Scheme(layer)
    kind = _UNREADABLE.get(str(format), "weights in an unknown format")
    return Scheme(layer, refusal=unreadable(kind, f"ComfyUI's format is {format!r} for {layer}"))
