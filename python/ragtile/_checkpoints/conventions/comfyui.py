"""ComfyUI's convention: padded data, swizzled scales, and a marker for each layer."""

import json
from collections.abc import Sequence
from functools import partial

import torch

from ragtile._checkpoints.conventions.common import Layers, Readers, Tensors, layer_of, stems
from ragtile._checkpoints.files import Checkpoint, Json, as_object, parse_object
from ragtile._checks import check_choice, check_tensor
from ragtile._formats import FORMATS, round_up
from ragtile._quantized import Quantized

NAME = "ComfyUI"
HAS_STACKS = False
WRITTEN_FORMATS = ("mxfp8", "nvfp4")
_MARKER = ".comfy_quant"
_HEADER_MARKER = "_quantization_metadata"


def _padded_data_shape(shape: Sequence[int], format: str) -> tuple[int, ...]:
    spec = FORMATS[format]
    return spec.data_shape([round_up(size, spec.block_columns) for size in shape])


def layout(format: str) -> dict[str, str]:
    order = "high_first" if format == "nvfp4" else "low_first"
    return {"scale_layout": "swizzled", "nibble_order": order}


def obstacle(name: str, shape: Sequence[int], format: str) -> str | None:
    is_linear = name.endswith(".weight") and len(shape) == 2
    return None if is_linear else f"{NAME} needs a matrix named <layer>.weight"


def pack(name: str, weight: Quantized) -> Tensors:
    data = weight.data
    if data.shape != (padded := _padded_data_shape(weight.shape, weight.format)):
        data = data.new_zeros(padded)
        data[: weight.data.shape[0], : weight.data.shape[1]] = weight.data
    # ComfyUI knows the unpadded shape from its model's code, but `load` does not.
    text = json.dumps({"format": weight.format, "orig_shape": list(weight.shape)})
    tensors = {
        name: data,
        f"{name}_scale": weight.scales,
        layer_of(name) + _MARKER: torch.tensor(list(text.encode()), dtype=torch.uint8),
    }
    if weight.global_scale is not None:
        tensors[f"{name}_scale_2"] = weight.global_scale
    return tensors


def marker(format: str, layers: Layers) -> None:
    return None


def _read_plain_fp8(data: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """One scale for the whole matrix is block FP8 with that scale in every block."""
    if scale.numel() != 1 or data.dim() != 2:
        raise ValueError("float8_e4m3fn needs a matrix with one scale")
    blocks = FORMATS["fp8_128x128"].scale_shape(data.shape, swizzled=False)
    return Quantized(data, torch.full(blocks, scale.item(), dtype=torch.float32), "fp8_128x128")


def _read(layer: Json, tensors: Tensors, name: str) -> Quantized:
    check_choice("format", layer.get("format"), (*WRITTEN_FORMATS, "float8_e4m3fn"))
    tensors.pop(layer_of(name) + _MARKER, None)
    format, data, scales = layer["format"], tensors.pop(name), tensors.pop(f"{name}_scale")
    if format == "float8_e4m3fn":
        return _read_plain_fp8(data, scales)

    spec = FORMATS[format]
    check_tensor("its scale", scales, (torch.uint8, spec.scale_dtype))
    match shape := layer.get("orig_shape"):
        case [int(), int()] if _padded_data_shape(shape, format) == data.shape:
            rows, columns = spec.data_shape(shape)
            data = data[:rows, :columns]
        case _ if shape is not None:
            raise ValueError(f"orig_shape is {shape}, but the data has shape {list(data.shape)}")
    return Quantized(
        data,
        scales.view(spec.scale_dtype),
        format,
        global_scale=tensors.pop(f"{name}_scale_2") if format == "nvfp4" else None,
        shape=shape,
        **layout(format),
    )


def readers(checkpoint: Checkpoint) -> Readers:
    """Empty unless the checkpoint has ComfyUI's markers. The header's win, as they do there."""
    layers = {}
    for layer in stems(checkpoint.tensors, _MARKER):
        text = checkpoint.read(layer + _MARKER)
        check_tensor(layer + _MARKER, text, (torch.uint8,))
        layers[layer] = parse_object(text.numpy().tobytes(), layer + _MARKER)
    for metadata in checkpoint.metadata.values():
        if _HEADER_MARKER in metadata:
            header = parse_object(metadata[_HEADER_MARKER], _HEADER_MARKER)
            for layer, entry in as_object(header.get("layers"), f"{_HEADER_MARKER}.layers").items():
                layers[layer] = as_object(entry, f"{layer} in {_HEADER_MARKER}")
    return {f"{layer}.weight": partial(_read, entry) for layer, entry in layers.items()}
