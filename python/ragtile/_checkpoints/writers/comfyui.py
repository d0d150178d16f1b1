"""ComfyUI's convention."""

import json

import torch

from ragtile._checkpoints.readers import comfyui
from ragtile._checkpoints.readers.comfyui import MARKER, padded_data_shape
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.writers import comfyui_layers
from ragtile._checkpoints.writers.common import FP8_PER_TENSOR, Layers, Shapes, Tensors
from ragtile._tensor.quantized import Quantized

NAME = "ComfyUI"
WRITTEN_FORMATS = ("mxfp8", "nvfp4", FP8_PER_TENSOR)
LOADING = (
    "ComfyUI loads one .safetensors file. Put it in models/diffusion_models for the Load "
    "Diffusion Model node, in models/checkpoints for Load Checkpoint if it has a VAE inside, or in "
    "models/text_encoders for Load CLIP."
)

check = comfyui_layers.check


def layout(format: str) -> dict[str, str]:
    return {} if format == FP8_PER_TENSOR else comfyui.layout(format)


def obstacles(shapes: Shapes, format: str) -> dict[str, str]:
    reasons = {
        name: f"{NAME} needs a matrix named <layer>.weight"
        for name, shape in shapes.items()
        if not name.endswith(".weight") or len(shape) != 2
    }
    for name in comfyui_layers.other_parts(shapes):
        reasons.setdefault(name, "not part of the diffusion model")
    for name in comfyui_layers.not_linear(shapes):
        reasons.setdefault(name, f"{NAME} may read it without its scales")
    if format != FP8_PER_TENSOR:
        matrices = (name for name in shapes if name not in reasons)
        stored = {name: padded_data_shape(shapes[name], format) for name in matrices}
        for name in comfyui_layers.misdetected(shapes, stored):
            reasons[name] = f"{NAME} may detect the model from its shape"
    return reasons


def pack(name: str, weight: Quantized, **settings: object) -> Tensors:
    data, scales = weight.data, weight.scales
    # ComfyUI knows the unpadded shape from its model's code, but `load` does not.
    layer: dict[str, object] = {"format": weight.format, "orig_shape": list(weight.shape)}
    if weight.format == "fp8_128x128":  # which is how FP8_PER_TENSOR is held
        layer, scales = {"format": "float8_e4m3fn"}, scales[0, 0]
    elif data.shape != (padded := padded_data_shape(weight.shape, weight.format)):
        data = data.new_zeros(padded)
        data[: weight.data.shape[0], : weight.data.shape[1]] = weight.data
    text = torch.tensor(list(json.dumps(layer | settings).encode()), dtype=torch.uint8)
    tensors = {name: data, f"{name}_scale": scales, layer_of(name) + MARKER: text}
    if weight.global_scale is not None:
        tensors[f"{name}_scale_2"] = weight.global_scale
    return tensors


def marker(layers: Layers) -> None:
    return None
