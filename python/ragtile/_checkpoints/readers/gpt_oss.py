"""MXFP4 experts as gpt-oss stores them: `[E, N, K/32, 16]` bytes, and a scale for each 16."""

from collections.abc import Collection

import torch

from ragtile._checkpoints.files import Json
from ragtile._checkpoints.readers.common import Readers, Take, stems
from ragtile._checks import check_tensor
from ragtile._quantized import Quantized


def _read(take: Take, name: str) -> Quantized:
    blocks, scales = take(f"{name}_blocks"), take(f"{name}_scales")
    check_tensor("its scale", scales, (torch.uint8, torch.float8_e8m0fnu))
    if blocks.dim() < 3 or blocks.shape[-1] != 16:
        raise ValueError(f"its blocks have shape {list(blocks.shape)}, not [..., N, K/32, 16]")
    return Quantized(blocks.flatten(-2), scales.view(torch.float8_e8m0fnu), "mxfp4")


def readers(marker: Json, names: Collection[str]) -> Readers:
    return dict.fromkeys(stems(names, "_blocks"), _read)
