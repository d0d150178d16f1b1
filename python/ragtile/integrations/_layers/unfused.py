"""An expert layer made of grouped GEMMs, for the experts that `moe` does not cover.

Low-rank adapters are applied beside a stack, and never added to it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

import ragtile

Weights = ragtile.Quantized | Tensor | ragtile.WeightCache
_ALIGNMENT = 8  # PyTorch's grouped matmul wants BF16 rows that are a multiple of 16 bytes.


class LowRank(NamedTuple):
    """Adds `scale * b @ a` to an `[E, N, K]` stack. `a` is `[E, r, K]`, and `b` is `[E, N, r]`."""

    a: Tensor
    b: Tensor
    scale: float


def adapters_of(experts: Any, stack: str) -> Sequence[LowRank]:
    adapters: Sequence[LowRank] = vars(experts).get(f"_{stack}_adapters", ())
    return adapters


@contextlib.contextmanager
def adapted(experts: Any, stack: str, adapters: Sequence[LowRank]) -> Iterator[None]:
    setattr(experts, f"_{stack}_adapters", adapters)
    try:
        yield
    finally:
        delattr(experts, f"_{stack}_adapters")


def factors_of(adapters: Sequence[LowRank]) -> tuple[Tensor, Tensor] | None:
    """Those of one adapter that does the work of all, as `moe` takes it."""
    if not adapters:
        return None
    a, b = [each.a for each in adapters], [each.b * each.scale for each in adapters]
    return (a[0], b[0]) if len(adapters) == 1 else (torch.cat(a, 1), torch.cat(b, 2))


def _aligned(matrices: Tensor) -> Tensor:
    rows, columns = (-size % _ALIGNMENT for size in matrices.shape[1:])
    return pad(matrices.bfloat16(), (0, columns, 0, rows)).contiguous()


def _low_rank_product(rows: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """In BF16, the only type for which PyTorch's grouped matmul does not wait for a GPU."""
    # It would not write the rows past the last group, so they join that group.
    ends = pad(ends[:-1], (0, 1), value=len(rows))
    rows, gap = rows.bfloat16(), -rows.shape[1] % _ALIGNMENT
    rows = pad(rows, (0, gap)) if gap else rows
    inner = grouped_mm(rows.contiguous(), _aligned(a).mT, offs=ends)
    return grouped_mm(inner, _aligned(b).mT, offs=ends)[:, : b.shape[1]]


class Projection(NamedTuple):
    """One of an expert's two products. `parts` is its stack, in equal parts along the rows."""

    parts: Sequence[Weights]
    bias: Tensor | None
    adapters: Sequence[LowRank]
    activation_format: str | None = None

    @property
    def experts(self) -> int:
        stack = self.parts[0]
        return (stack.weight if isinstance(stack, ragtile.WeightCache) else stack).shape[0]

    @property
    def quantizes_rows(self) -> bool:
        format = getattr(self.parts[0], "format", "fp8_128x128")
        return format.startswith("fp8") or self.activation_format not in (None, "bfloat16")

    def base_product(self, rows: Tensor, ends: Tensor) -> Tensor:
        count, format = len(self.parts), self.activation_format
        biases = [None] * count if self.bias is None else self.bias.chunk(count, -1)
        results = [
            ragtile.grouped_linear(rows, stack, ends, bias=bias, activation_format=format)
            for stack, bias in zip(self.parts, biases, strict=True)
        ]
        return (results[0] if count == 1 else torch.cat(results, -1)).bfloat16()

    def plus_adapters(self, base: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
        factors = factors_of(self.adapters)
        return base if factors is None else base + _low_rank_product(rows, *factors, ends)


class _Gather(torch.autograd.Function):
    """`matrix[sources]`, where `places[i]` lists the rows of the result that are copies of row `i`.

    Its gradient is a gather too. Autograd's own would add atomically, in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return matrix.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        copies = dy.index_select(0, places.flatten())
        return copies if places.dim() == 1 else copies.unflatten(0, places.shape).sum(1), None, None


def _through_experts(
    rows: Tensor,
    ends: Tensor,
    first: Projection,
    down: Projection,
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    """It rounds where `moe` does, so that a new adapter, which is zero, changes nothing."""
    base = first.base_product(rows, ends)
    inner = activate(first.plus_adapters(base, rows, ends).float()).bfloat16()
    if not (first.adapters and down.quantizes_rows):
        return down.plus_adapters(down.base_product(inner, ends), inner, ends)
    # An adapter moves `inner` by less than a step of FP8, so its share is quantized separately.
    unadapted = activate(base.detach().float()).bfloat16().detach()
    change = down._replace(bias=None).base_product(inner - unadapted, ends)
    return down.base_product(unadapted, ends) + down.plus_adapters(change, inner, ends)


def unfused_moe(
    hidden: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    first: Projection,
    down: Projection,
    activate: Callable[[Tensor], Tensor],
    normalize: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`normalize` takes the experts' results, and the expert of each row."""
    count, top_k = down.experts, topk_ids.shape[1]
    has_expert = (topk_ids >= 0) & (topk_ids < count)
    row_experts, row_slots = topk_ids.where(has_expert, count).flatten().sort(stable=True)
    slot_rows = row_slots.argsort()
    experts = torch.arange(count, dtype=row_experts.dtype, device=row_experts.device)
    ends = torch.searchsorted(row_experts, experts, right=True, out_int32=True)

    rows = _Gather.apply(hidden, row_slots // top_k, slot_rows.view(topk_ids.shape))
    rows = _through_experts(rows, ends, first, down, activate)
    if normalize is not None:
        rows = normalize(rows.to(hidden.dtype), row_experts.clamp(max=count - 1))
    slots: Tensor = _Gather.apply(rows, slot_rows, row_slots).unflatten(0, topk_ids.shape)
    weights = topk_weights.float().where(has_expert, 0)
    return (slots * weights[..., None]).sum(1).to(hidden.dtype)
