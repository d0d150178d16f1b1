"""An expert layer in PyTorch's BF16 operators, in the two ways that transformers has."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu


def _gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return silu(gate) * up


def by_expert(
    hidden: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    out = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, places = torch.where(ids == expert)
        rows = linear(_gated(linear(hidden[tokens], gate_up[expert])), down[expert])
        out.index_add_(0, tokens, rows * weights[tokens, places, None])
    return out.to(hidden.dtype)


def grouped(hidden: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    experts, slots = ids.flatten().sort()
    tokens = slots // ids.shape[1]
    offs = experts.bincount(minlength=len(down)).cumsum(0, dtype=torch.int32)
    both = torch._grouped_mm(hidden[tokens], gate_up.mT, offs)
    rows = torch._grouped_mm(_gated(both), down.mT, offs) * weights.flatten()[slots, None]
    out = torch.zeros_like(hidden, dtype=torch.float32)
    return out.index_add_(0, tokens, rows).to(hidden.dtype)
