"""Many quantized weights of one layout as one stack, which moves and is rearranged at once."""

import math
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from ragtile._tensor.quantized import PARTS, Quantized, as_movable


def layout_of(weight: Tensor | Quantized) -> Hashable:
    """Equal for weights that differ only in their values."""
    if isinstance(weight, Tensor):
        return weight.shape, weight.dtype
    parts = (getattr(weight, name) for name in PARTS)
    layouts = (part if part is None else layout_of(part) for part in parts)
    return weight.format, weight.shape, weight.scale_layout, weight.nibble_order, *layouts


def empty_stack(like: Quantized, count: int, device: torch.device | str) -> Quantized:
    """`[matrices, N, K]`, with room for the matrices of `count` such weights."""
    matrices = count * math.prod(like.shape[:-2])
    return like._map(lambda part: part.new_empty(matrices, *part.shape[-2:], device=device))


def as_stack(weight: Quantized) -> Quantized:
    """A view as `[matrices, N, K]`."""
    matrices = math.prod(weight.shape[:-2])
    return weight._map(lambda part: part.reshape(matrices, *part.shape[-2:]))


def stack_of(
    pieces: Iterable[Quantized], like: Quantized, count: int, device: torch.device
) -> Quantized:
    """Fills an `empty_stack` from pieces that are whole matrices, or whole blocks of rows.

    It takes one piece at a time, because small tensors that are kept would fragment the heap.
    """
    stack = empty_stack(like, count, device)
    parts = {name: as_movable(part) for name, part in stack._matrices().items()}
    rows_of = {name: part.flatten(0, 1) for name, part in parts.items()}
    filled = dict.fromkeys(parts, 0)
    for piece in pieces:
        matrix = filled["data"] // max(stack.shape[1], 1)
        for name, part in piece._matrices().items():
            rows = as_movable(part).flatten(0, -2)
            start = matrix if parts[name].shape[1] == 1 else filled[name]
            filled[name] = start + len(rows)
            rows_of[name][start : filled[name]].copy_(rows, non_blocking=device.type == "cuda")
    return stack


def regrouped(stack: Quantized, header: Quantized) -> Quantized:
    """The same rows in the same order, in the shapes of a header that can hold them."""
    parts = stack._matrices()
    for name, wanted in header._matrices().items():
        part = parts[name]
        if part.numel() == wanted.numel():
            parts[name] = part.reshape(wanted.shape)
        else:  # On one side, a matrix's rows share their scale.
            of_rows = part.expand(-1, stack.shape[1], -1).reshape(*header.shape[:-1], -1)
            parts[name] = of_rows[..., : wanted.shape[-2], :].contiguous()
    return header._with_matrices(parts)
