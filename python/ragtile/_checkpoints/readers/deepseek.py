"""`quant_method: fp8`: DeepSeek's block FP8, and what others publish under the same marker.

Every scale multiplies, even `_scale_inv`.
"""

from functools import partial

import torch

from ragtile._checkpoints.files import Checkpoint, Json
from ragtile._checkpoints.readers import compressed_tensors, modelopt, scales
from ragtile._checkpoints.readers.common import (
    Readers,
    Take,
    dtype_of,
    holds_codes,
    scaled_weights,
    stems,
)
from ragtile._checkpoints.readers.refusals import check_scaled, unreadable
from ragtile._tensor.quantized import Quantized

BLOCK = [128, 128]


def _read(blocks: list[scales.Block], scale_name: str, take: Take, name: str) -> Quantized:
    data, stored = take(name), take(scale_name)
    if data.dtype == torch.int8:  # DeepSeek-V4's experts
        return Quantized(data.view(torch.uint8), scales.as_exponents(stored), "mxfp4")
    return scales.fp8(data, stored, blocks)


def _blocks(marker: Json, checkpoint: Checkpoint) -> list[scales.Block]:
    match block := marker.get("weight_block_size"):
        case None:
            return [scales.MX_BLOCK]
        case [int(height), int(width)] if height > 0 and width in (32, 128):
            return [(height, width), scales.MX_BLOCK]
    kind = "FP8 weights whose blocks are not 32 or 128 columns wide"
    raise unreadable(checkpoint, kind, f"weight_block_size is {block}")


def _scale_names(checkpoint: Checkpoint) -> dict[str, str]:
    names = {}
    # DeepSeek-V4's name and Mistral's. A norm's own parameter may be called `scale` too.
    for suffix in (".scale", ".qscale_weight"):
        for layer in stems(checkpoint.tensors, suffix):
            if holds_codes(checkpoint, f"{layer}.weight"):
                names[f"{layer}.weight"] = layer + suffix
    for suffix in ("_scale", "_scale_inv"):
        names |= {name: name + suffix for name in scaled_weights(checkpoint, suffix)}
    return names


def readers(marker: Json, checkpoint: Checkpoint) -> Readers:
    blocks = _blocks(marker, checkpoint)
    found: Readers = {
        name: partial(_read, blocks, scale) for name, scale in _scale_names(checkpoint).items()
    }
    # Models whose experts were quantized again keep the marker of their other layers.
    if marker.get("moe_quant_algo") == "NVFP4":
        found = {
            **found,
            **dict.fromkeys(scaled_weights(checkpoint, "_scale_2"), modelopt.read_nvfp4),
            **dict.fromkeys(
                scaled_weights(checkpoint, "_global_scale"), compressed_tensors.read_fp4
            ),
        }
    if "fp4" in (marker.get("expert_dtype"), checkpoint.config.get("expert_dtype")):
        packed = (name for name in checkpoint.tensors if dtype_of(checkpoint, name) == "I8")
        check_scaled(checkpoint, (name for name in packed if ".experts." in name), found)
    return found
