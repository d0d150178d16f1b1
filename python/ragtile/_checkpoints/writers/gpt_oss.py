"""gpt-oss's convention, which covers only stacks of experts in MXFP4."""

import torch

from ragtile._checkpoints.files.layout import Json
from ragtile._checkpoints.writers import compressed_tensors
from ragtile._checkpoints.writers.common import Layers, Tensors
from ragtile._tensor.quantized import Quantized

NAME = "gpt-oss"

obstacles = compressed_tensors.obstacles


def serves(model_type: object, format: str) -> bool:
    return model_type == "gpt_oss" and format == "mxfp4"


def pack(name: str, weight: Quantized) -> Tensors:
    return {
        f"{name}_blocks": weight.data.unflatten(-1, (-1, 16)),
        f"{name}_scales": weight.scales.view(torch.uint8),
    }


def marker(layers: Layers) -> Json:
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(layers.kept)}
