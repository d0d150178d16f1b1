"""ComfyUI's convention: padded data, swizzled scales, and a marker for each layer."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from ragtile._checkpoints.files import Checkpoint, Json, as_object, parse_object
from ragtile._checkpoints.readers.common import Readers, Take, layer_of, stems
from ragtile._checks import check_choice, check_tensor
from ragtile._formats import FORMATS, round_up
from ragtile._quantized import Quantized

MARKER = ".comfy_quant"
_HEADER_MARKER = "_quantization_metadata"


def padded_data_shape(shape: Sequence[int], format: str) -> tuple[int, ...]:
    spec = FORMATS[format]
    return spec.data_shape([round_up(size, spec.block_columns) for size in shape])


def layout(format: str) -> dict[str, str]:
    order = "high_first" if format == "nvfp4" else "low_first"
    return {"scale_layout": "swizzled", "nibble_order": order}


def _read_plain_fp8(data: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """One scale for the whole matrix is block FP8 with that scale in every block."""
    if scale.numel() != 1 or data.dim() != 2:
        raise ValueError("float8_e4m3fn needs a matrix with one scale")
    blocks = FORMATS["fp8_128x128"].scale_shape(data.shape, swizzled=False)
    return Quantized(data, scale.float().reshape(1, 1).repeat(blocks), "fp8_128x128")


def _read(layer: Json, take: Take, name: str) -> Quantized:
    check_choice("format", layer.get("format"), ("mxfp8", "nvfp4", "float8_e4m3fn"))
    with suppress(KeyError):  # it may be in the header
        take(layer_of(name) + MARKER)
    format, data, scales = layer["format"], take(name), take(f"{name}_scale")
    if format == "float8_e4m3fn":
        return _read_plain_fp8(data, scales)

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


def readers(checkpoint: Checkpoint) -> Readers:
    """Empty unless the checkpoint has ComfyUI's markers. The header's win, as they do there."""
    layers = {}
    for layer in stems(checkpoint.tensors, MARKER):
        text = checkpoint.read(layer + MARKER)
        check_tensor(layer + MARKER, text, (torch.uint8,))
        layers[layer] = parse_object(text.numpy().tobytes(), layer + MARKER)
    for metadata in checkpoint.metadata.values():
        if _HEADER_MARKER in metadata:
            header = parse_object(metadata[_HEADER_MARKER], _HEADER_MARKER)
            for layer, entry in as_object(header.get("layers"), f"{_HEADER_MARKER}.layers").items():
                layers[layer] = as_object(entry, f"{layer} in {_HEADER_MARKER}")
    return {f"{layer}.weight": partial(_read, entry) for layer, entry in layers.items()}
