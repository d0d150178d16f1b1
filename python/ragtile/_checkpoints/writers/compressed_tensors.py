"""compressed-tensors' convention, for weights only."""

import torch

from ragtile._checkpoints.files import Json
from ragtile._checkpoints.readers import compressed_tensors
from ragtile._checkpoints.readers.compressed_tensors import STORAGE, data_name, elements_of
from ragtile._checkpoints.writers.common import Layers, Shapes, Tensors
from ragtile._formats import FORMATS
from ragtile._quantized import Quantized

NAME = compressed_tensors.NAME
HAS_STACKS = False


def layout(format: str) -> dict[str, str]:
    return {}


def obstacles(shapes: Shapes, format: str) -> dict[str, str]:
    block = FORMATS[format].block_columns
    reason = f"{NAME} needs K to be a multiple of {block}"
    return {name: reason for name, shape in shapes.items() if shape and shape[-1] % block}


def pack(name: str, weight: Quantized) -> Tensors:
    scales = weight.scales.view(torch.uint8) if weight.format.startswith("mx") else weight.scales
    tensors = {data_name(name, weight.format): weight.data, f"{name}_scale": scales}
    if weight.global_scale is not None:
        tensors[f"{name}_global_scale"] = weight.global_scale.reciprocal().reshape(-1)
    return tensors


def marker(format: str, layers: Layers) -> Json:
    scale_dtype = {"fp8_1x128": None, "nvfp4": "torch.float8_e4m3fn"}.get(format, "torch.uint8")
    weights = elements_of(format) | {
        "strategy": "tensor_group" if format == "nvfp4" else "group",
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": scale_dtype,
    }
    targets = ["Linear", *layers.quantized_embeddings]
    group = {"targets": targets, "format": STORAGE[format], "weights": weights}
    return {
        "quant_method": NAME,
        "format": STORAGE[format],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(layers.kept),
    }
