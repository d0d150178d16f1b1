"""Makes a `Quantized` of a weight's tensors, whose types and shapes tell its format and layout."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.readers import scales
from ragtile._checkpoints.readers.common import Block, Take, layer_of
from ragtile._checkpoints.readers.parts import DIVISOR, Parts
from ragtile._tensor.formats import ceil_div
from ragtile._tensor.quantized import Quantized

_FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_STACK_SCALE = "_weight_scale"  # ModelOpt's
_GATE_UP, _QKV = re.compile("^(gate_up|w13)"), re.compile("qkv|query_key_value|W_pack")


def has_joined_halves(name: str, data: Tensor) -> bool:
    """compressed-tensors' expert packer joins gate and up after each was quantized alone."""
    return name.endswith("gate_up_proj.weight") and data.dim() == 3 and data.shape[1] % 2 == 0


def _role(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]


def _pieces(checkpoint: Checkpoint, name: str, data: Tensor) -> scales.Pieces:
    """The matrices that a fused layer may have been joined from, after each was quantized."""
    layer = _role(name)
    rows, model_type = data.shape[-2], str(checkpoint.setting("model_type"))
    # gpt-oss's gate and up rows alternate.
    if _GATE_UP.search(layer) and rows % 2 == 0 and model_type != "gpt_oss":
        return scales.Pieces([(rows // 2,) * 2], has_joined_halves(name, data))
    heads = checkpoint.setting("num_attention_heads")
    groups = checkpoint.setting("num_key_value_heads") or heads
    is_qkv = _QKV.search(layer)
    if not (is_qkv and type(heads) is type(groups) is int and heads and rows % groups == 0):
        return scales.Pieces()
    size = checkpoint.setting("head_dim") or data.shape[-1] // heads
    by_role = (heads * size, groups * size, groups * (checkpoint.setting("v_head_dim") or size))
    choices = [(rows // groups,) * groups, *[by_role] * (sum(by_role) == rows)]
    return scales.Pieces(choices, model_type.startswith("mimo_v2"))


def _own_share(checkpoint: Checkpoint, parts: Parts, take: Take, part: str) -> Tensor:
    """A table's scale is one value for all its shards, or one for each shard, row or block."""
    stored = take(part)
    if not parts.shards or layer_of(part) == layer_of(parts.data) or stored.numel() == 1:
        return stored
    heights = [checkpoint.tensors[shard].shape[0] for shard in parts.shards]
    index, rows = parts.shards.index(parts.data), sum(heights)
    tall = scales.SQUARE_BLOCK[0]
    for block in (1, tall):
        if len(stored) * block == rows and not any(height % block for height in heights):
            return stored.narrow(0, sum(heights[:index]) // block, heights[index] // block).clone()
    may_be_blocks = stored.dim() > 1 and len(stored) == ceil_div(rows, tall)
    if stored.numel() == len(heights) and not may_be_blocks:
        return stored.flatten()[index].clone()
    raise ValueError(
        f"{part} has shape {list(stored.shape)}; a table of {rows} rows in {len(heights)} shards "
        "needs one scale, or one for each shard, row, or block that lies in one shard"
    )


def _is_transposed(checkpoint: Checkpoint, parts: Parts, data: Tensor, stored: Tensor) -> bool:
    """ModelOpt stores a stack as its model holds it, which may be `[E, K, N]`."""
    if not parts.scale.endswith(_STACK_SCALE) or data.dim() != 3:
        return False
    if stored.dtype == torch.float8_e4m3fn:
        return stored.shape[1:2] != data.shape[1:2]
    stacks = (f"{layer_of(parts.data)}.{stack}_proj" for stack in ("gate_up", "down"))
    match [checkpoint.header(name) for name in stacks if name in checkpoint.tensors]:
        case [gate_up, down] if gate_up.dim() == down.dim() == 3:
            hidden, width = (s.shape[2] * (1 + (s.dtype in _FP4_PAIRS)) for s in (gate_up, down))
            return (gate_up.shape[1], down.shape[1]) != (2 * width, hidden)
    model_type = checkpoint.setting("model_type")
    return model_type is None or model_type.startswith(("llama4", "gpt_oss"))


def _transposed(part: Tensor) -> Tensor:
    return part.view(torch.uint8).mT.contiguous().view(part.dtype)


def _global_scale(name: str, stored: Tensor, data: Tensor, pieces: scales.Pieces) -> Tensor:
    scale = stored.float()
    # Arithmetic on the meta device would import PyTorch's compiler, which takes seconds.
    if name.endswith(DIVISOR) and not scale.is_meta:
        scale = scale.reciprocal()
    if scale.numel() in (1, math.prod(data.shape[:-2])):
        return scale.squeeze()
    if scale.shape == data.shape[:-1]:
        return scale[..., None]
    per_row = pieces.spread_each(scale, data)
    return scale if per_row is None else per_row


def can_stack(checkpoint: Checkpoint, name: str, parts: Parts) -> bool:
    """Whether it is a matrix whose parts would mean the same in a stack of such layers."""
    stored = (checkpoint.tensors.get(part) for part in (parts.scale, parts.global_scale))
    return (
        len(checkpoint.tensors[parts.data].shape) == 2
        and all(len(scale.shape) <= 2 for scale in stored if scale)
        and not (_GATE_UP.search(_role(name)) or _QKV.search(_role(name)))
        and not (parts.shards or parts.scale.endswith(_STACK_SCALE))
    )


def read(
    checkpoint: Checkpoint, name: str, parts: Parts, blocks: Sequence[Block], take: Take
) -> Quantized:
    """`blocks` are those that the marker gives this weight, since shapes may fit several."""
    data, stored = take(parts.data), _own_share(checkpoint, parts, take, parts.scale)
    if parts.data.endswith("_blocks"):
        if data.dim() < 3 or data.shape[-1] != 16:
            raise ValueError(f"its blocks have shape {list(data.shape)}, not [..., N, K/32, 16]")
        data = data.flatten(-2)
    if data.dim() < 2:
        raise ValueError(f"it has shape {list(data.shape)}, so it is not a matrix or a stack")
    is_nvfp4 = data.dtype in _FP4_PAIRS and stored.dtype == torch.float8_e4m3fn
    if _is_transposed(checkpoint, parts, data, stored):
        if stored.dtype in scales.EXPONENTS or stored.dim() > 3:  # their blocks do not follow K
            raise ValueError("it is MXFP8, MXFP4 or block FP8, but is stored as [E, K, N]")
        data, stored = _transposed(data), _transposed(stored) if is_nvfp4 else stored
    pieces = _pieces(checkpoint, name, data)
    if data.dtype not in _FP4_PAIRS:
        if stored.dim() == data.dim() + 2:  # ModelOpt keeps axes for a block's rows and columns.
            stored, blocks = stored.squeeze((-3, -1)), [scales.SQUARE_BLOCK]
        return scales.fp8(data, stored, blocks, pieces)
    if not is_nvfp4:
        return Quantized(data.view(torch.uint8), scales.as_exponents(stored), "mxfp4")
    second = _own_share(checkpoint, parts, take, parts.global_scale)
    global_scale = _global_scale(parts.global_scale, second, data, pieces)
    return Quantized(data.view(torch.uint8), stored, "nvfp4", global_scale=global_scale)
