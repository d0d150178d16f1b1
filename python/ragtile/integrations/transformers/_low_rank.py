"""Low-rank adapters on a stack of experts, applied beside the stack and never added to it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

_ALIGNMENT = 8  # PyTorch's grouped matmul wants BF16 rows that are a multiple of 16 bytes.


class LowRank(NamedTuple):
    """Adds `scale * b @ a` to an `[E, N, K]` stack. `a` is `[E, r, K]`, and `b` is `[E, N, r]`."""

    a: Tensor
    b: Tensor
    scale: float


def adapters_of(experts: Any, stack: str) -> Sequence[LowRank]:
    adapters: Sequence[LowRank] = getattr(experts, f"_{stack}_adapters", ())
    return adapters


@contextlib.contextmanager
def adapted(experts: Any, stack: str, adapters: Sequence[LowRank]) -> Iterator[None]:
    setattr(experts, f"_{stack}_adapters", adapters)
    try:
        yield
    finally:
        delattr(experts, f"_{stack}_adapters")


def _aligned(matrices: Tensor) -> Tensor:
    rows, columns = (-size % _ALIGNMENT for size in matrices.shape[1:])
    return pad(matrices.bfloat16(), (0, columns, 0, rows)).contiguous()


def low_rank_product(rows: Tensor, adapters: Sequence[LowRank], ends: Tensor) -> Tensor:
    """In BF16, the only type for which PyTorch's grouped matmul does not wait for a GPU."""
    a = torch.cat([adapter.a for adapter in adapters], 1)
    b = torch.cat([adapter.b * adapter.scale for adapter in adapters], 2)
    # It would not write the rows past the last group, so they join that group.
    ends = pad(ends[:-1], (0, 1), value=len(rows))
    rows, gap = rows.bfloat16(), -rows.shape[1] % _ALIGNMENT
    rows = pad(rows, (0, gap)) if gap else rows
    inner = grouped_mm(rows.contiguous(), _aligned(a).mT, offs=ends)
    return grouped_mm(inner, _aligned(b).mT, offs=ends)[:, : b.shape[1]]
