"""An expert layer made of grouped GEMMs, for the experts that `moe` does not cover."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ragtile
from ragtile.integrations.transformers._low_rank import LowRank, low_rank_product

Weights = ragtile.Quantized | Tensor | ragtile.WeightCache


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
        return format.startswith("fp8") or self.activation_format is not None

    def base_product(self, rows: Tensor, ends: Tensor) -> Tensor:
        count, format = len(self.parts), self.activation_format
        biases = [None] * count if self.bias is None else self.bias.chunk(count, -1)
        results = [
            ragtile.grouped_linear(rows, stack, ends, bias=bias, activation_format=format)
            for stack, bias in zip(self.parts, biases, strict=True)
        ]
        return (results[0] if count == 1 else torch.cat(results, -1)).bfloat16()

    def plus_adapters(self, base: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
        return base + low_rank_product(rows, self.adapters, ends) if self.adapters else base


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
