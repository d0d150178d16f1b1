"""ComfyUI's convention."""

import json

import torch

from ragtile._checkpoints.readers import comfyui
from ragtile._checkpoints.readers.comfyui import MARKER, padded_data_shape
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.writers.common import Layers, Shapes, Tensors
from ragtile._quantized import Quantized

NAME = "ComfyUI"
HAS_STACKS = False
WRITTEN_FORMATS = ("mxfp8", "nvfp4")
LOADING = (
    "Put the .safetensors file in ComfyUI's models folder, beside the model that it was made "
    "from, and choose it in the same loader node."
)

layout = comfyui.layout


def obstacles(shapes: Shapes, format: str) -> dict[str, str]:
    return {
        name: f"{NAME} needs a matrix named <layer>.weight"
        for name, shape in shapes.items()
        if not name.endswith(".weight") or len(shape) != 2
    }


def warnings(shapes: Shapes, format: str) -> list[str]:
    """What ComfyUI is known to misread, or not to detect, in a model with these tensors."""
    return []


def pack(name: str, weight: Quantized) -> Tensors:
    data = weight.data
    if data.shape != (padded := padded_data_shape(weight.shape, weight.format)):
        data = data.new_zeros(padded)
        data[: weight.data.shape[0], : weight.data.shape[1]] = weight.data
    # ComfyUI knows the unpadded shape from its model's code, but `load` does not.
    text = json.dumps({"format": weight.format, "orig_shape": list(weight.shape)})
    tensors = {
        name: data,
        f"{name}_scale": weight.scales,
        layer_of(name) + MARKER: torch.tensor(list(text.encode()), dtype=torch.uint8),
    }
    if weight.global_scale is not None:
        tensors[f"{name}_scale_2"] = weight.global_scale
    return tensors


def marker(format: str, layers: Layers) -> None:
    return None
