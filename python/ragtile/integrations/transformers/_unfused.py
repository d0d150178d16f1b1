"""An expert layer made of grouped GEMMs, for the experts that `moe` does not cover."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import ragtile
from ragtile._dense import rows_for
from ragtile._moe.autograd import Combine, Scatter
from ragtile._moe.experts import Weights
from ragtile._ops.rows import sort
from ragtile._weight_cache import uncached


def _multiply(
    rows: Tensor, stack: Weights, ends: Tensor, bias: Tensor | None, activation_format: str | None
) -> Tensor:
    if not isinstance(stack, ragtile.Quantized):
        return ragtile.grouped_linear(rows, stack, ends, bias=bias)
    a = rows_for(rows, stack, activation_format)
    return ragtile.grouped_gemm(a, stack, ends, bias=bias, out_dtype=rows.dtype)


def unfused_moe(
    hidden: Tensor,
    first: Sequence[Weights],
    down: Weights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activate: Callable[[Tensor], Tensor],
    first_bias: Tensor | None,
    down_bias: Tensor | None,
    normalize: Callable[[Tensor, Tensor], Tensor] | None = None,
    activation_format: str | None = None,
) -> Tensor:
    """`first` is the first stack, in equal parts along its rows.

    `normalize` takes the experts' results, and the expert of each row.
    """
    count = (down if isinstance(down, ragtile.Quantized) else uncached(down)).shape[0]
    ends, slot_rows = sort(topk_ids, count)
    rows = Scatter.apply(hidden, slot_rows)
    biases = [None] * len(first) if first_bias is None else first_bias.chunk(len(first), -1)
    parts = [
        _multiply(rows, stack, ends, bias, activation_format)
        for stack, bias in zip(first, biases, strict=True)
    ]
    rows = activate(parts[0] if len(parts) == 1 else torch.cat(parts, -1))
    rows = _multiply(rows, down, ends, down_bias, activation_format)
    if normalize is not None:
        numbers = torch.arange(len(rows), dtype=ends.dtype, device=ends.device)
        rows = normalize(rows, torch.searchsorted(ends[:-1], numbers, right=True))
    tokens: Tensor = Combine.apply(rows, topk_weights, slot_rows, hidden.dtype)
    return tokens
