"""The row operations that expert parallelism runs around its exchanges.

A slot is one of a token's k choices of expert. `slot_rows` is `[T, k]`, and holds each slot's row
in the order sorted by expert, or -1 if it has no expert.

These are not operators, since a layer that waits for the device is never traced. So each resolves
the negative bit itself, which C++ cannot see.
"""

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.moe import empty_sorted_slots
from ragtile._ops.operand import Operand


def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns each expert's end row, and the slot rows."""
    tokens, top_k = ids.shape
    _native.check_sort_sizes(tokens, top_k, experts)
    ends = ids.new_empty(experts, dtype=torch.int32)
    slot_rows = ids.new_empty(ids.shape, dtype=torch.int32)
    _native.sort(ends, slot_rows, ids.resolve_neg())
    return ends, slot_rows


def merge_runs(counts: Tensor, rows: int) -> Tensor:
    """The routing of rows that came from each rank in order of expert. `counts` is `[ranks, E]`."""
    routing = empty_sorted_slots(counts, counts.shape[1], rows)
    _native.merge_runs(routing, counts)
    return routing


def scatter(out: Operand, tokens: Tensor, slot_rows: Tensor) -> None:
    """Copies each token to its rows, which are plain or in block FP8."""
    _native.scatter(out, tokens.resolve_neg(), slot_rows)


def combine(rows: Tensor, slot_rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = rows.new_empty(slot_rows.shape[0], rows.shape[1], dtype=dtype)
    _native.combine(out, rows, slot_rows, None if weights is None else weights.resolve_neg())
    return out
