"""Unpacks INT4, which every writer stores eight to a 32-bit word, in its own order."""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from ragtile._tensor.checks import check_choice, check_tensor

# GPTQ's first version stores zero points less 1. Where one is 0, AutoGPTQ's nibble wraps to 15.
# GPTQModel and AutoRound subtract from the whole word, and so also borrow from the next nibble.
Int4Packing = Literal["compressed-tensors", "awq", "gptq", "gptq_borrowed", "gptq_v2"]
PER_WORD = 8
_ONE_IN_EACH_NIBBLE = 0x11111111


def _check(words: Tensor, packing: Int4Packing) -> None:
    check_tensor("words", words, (torch.int32,))
    check_choice("packing", packing, get_args(Int4Packing))
    if words.dim() < 2:
        raise ValueError(f"words has shape {list(words.shape)}; it must be a matrix or a stack")


def _bytes(words: Tensor) -> Tensor:
    """They are flattened first, because a lone column may have any stride."""
    flat = words.contiguous().view(-1)
    return flat.view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])


def _in_column_order(nibbles: Tensor, dim: int) -> Tensor:
    """An AWQ word holds its four even columns, and then its four odd ones. `dim` is negative."""
    halves = torch.unflatten(nibbles, dim, (-1, 2, 4))
    return halves.transpose(dim - 1, dim).flatten(dim - 2, dim)


def _awq_rows(words: Tensor) -> Tensor:
    """`[K, N/8]` as `[N, K/8]`. It transposes squares of 8 by 8 nibbles without unpacking them."""
    squares = pad(words, (0, 0, 0, -words.shape[-2] % PER_WORD)).unflatten(-2, (-1, PER_WORD))
    for step, mask in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        upper, lower = squares.unflatten(-2, (-1, 2, step)).unbind(-3)
        swapped = (upper >> 4 * step).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= swapped
        upper ^= swapped.bitwise_left_shift_(4 * step)
    return _in_column_order(squares.transpose(-3, -1).flatten(-3, -2), -2)


def unpack_int4_codes(words: Tensor, packing: Int4Packing) -> Tensor:
    """`weight_packed` or `qweight` as a `Quantized`'s data, `[..., N, K/2]`, on the same device.

    The codes that fill up a last word are kept. The result may be a view of `words`.
    """
    _check(words, packing)
    if packing == "compressed-tensors":
        return _bytes(words)
    return _bytes(_awq_rows(words) if packing == "awq" else words.mT)


def unpack_int4_zero_points(words: Tensor, packing: Int4Packing) -> Tensor:
    """`weight_zero_point` or `qzeros` as a `Quantized`'s zero points, `[..., N, groups]`.

    N is rounded up to a multiple of 8.
    """
    _check(words, packing)
    if packing == "gptq_borrowed":
        words = words + _ONE_IN_EACH_NIBBLE
    pairs = _bytes(words.mT if packing == "compressed-tensors" else words)
    zeros = torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)
    if packing == "gptq":
        zeros = (zeros + 1) & 15
    return (_in_column_order(zeros, -1) if packing == "awq" else zeros).mT.contiguous()
