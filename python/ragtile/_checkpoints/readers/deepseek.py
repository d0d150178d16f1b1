"""Block FP8 as DeepSeek and Qwen publish it. `_scale_inv` multiplies, despite its name."""

from collections.abc import Collection

import torch

from ragtile._checkpoints.files import Json
from ragtile._checkpoints.readers.common import Readers, Take, stems
from ragtile._checks import FLOATS, check_tensor
from ragtile._quantized import Quantized

BLOCK = [128, 128]


def _read(take: Take, name: str) -> Quantized:
    scales = take(f"{name}_scale_inv")
    check_tensor("its scale", scales, (*FLOATS, torch.float8_e8m0fnu))
    return Quantized(take(name), scales.float(), "fp8_128x128")


def readers(marker: Json, names: Collection[str]) -> Readers:
    if (block := marker.get("weight_block_size")) != BLOCK:
        raise ValueError(f"weight_block_size is {block}; only {BLOCK} can be read")
    return dict.fromkeys(stems(names, "_scale_inv"), _read)
