"""Block FP8 as DeepSeek and Qwen publish it. `_scale_inv` multiplies, despite its name."""

import re
from collections.abc import Collection, Sequence

import torch

from ragtile._checkpoints.conventions.common import Layers, Readers, Tensors, stems
from ragtile._checkpoints.files import Json
from ragtile._checks import FLOATS, check_tensor
from ragtile._quantized import Quantized

NAME = "DeepSeek"
HAS_STACKS = True
_BLOCK = [128, 128]


def layout(format: str) -> dict[str, str]:
    return {}


def obstacle(name: str, shape: Sequence[int], format: str) -> str | None:
    return None


def pack(name: str, weight: Quantized) -> Tensors:
    return {name: weight.data, f"{name}_scale_inv": weight.scales}


def _expert_modules(layers: Sequence[str]) -> set[str]:
    return {match[0] for layer in layers if (match := re.match(r".*\.experts(?=\.|$)", layer))}


def marker(format: str, layers: Layers) -> Json:
    # transformers converts a layer's experts as one module, so that needs an entry of its own.
    kept = {*layers.kept, *(_expert_modules(layers.kept) - _expert_modules(layers.quantized))}

    def exactly(layer: str) -> str:
        """transformers matches either end of a name: `mlp.gate` would cover `mlp.gate_proj`."""
        overlaps = (other.startswith(layer) or other.endswith(layer) for other in layers.quantized)
        return f"{layer}$" if any(overlaps) else layer

    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": _BLOCK,
        "modules_to_not_convert": [exactly(layer) for layer in sorted(kept)],
    }


def _read(tensors: Tensors, name: str) -> Quantized:
    scales = tensors.pop(f"{name}_scale_inv")
    check_tensor("its scale", scales, (*FLOATS, torch.float8_e8m0fnu))
    return Quantized(tensors.pop(name), scales.float(), "fp8_128x128")


def readers(marker: Json, names: Collection[str]) -> Readers:
    if (block := marker.get("weight_block_size")) != _BLOCK:
        raise ValueError(f"weight_block_size is {block}; only {_BLOCK} can be read")
    return dict.fromkeys(stems(names, "_scale_inv"), _read)
