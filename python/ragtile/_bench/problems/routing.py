"""A synthetic routing that repeats itself as a trained model's does. Random weights' does not."""

from collections import OrderedDict

import torch
from torch import Tensor

STEPS = 384


def lru_hit_rate(trace: Tensor, slots: int) -> float:
    """Of `[steps, layers, k]` ids, in one pool for all layers."""
    recent: OrderedDict[tuple[int, int], bool] = OrderedDict()
    hits = 0
    for step in trace.tolist():
        for layer, ids in enumerate(step):
            keys = [(layer, expert) for expert in ids]
            hits += sum(recent.pop(key, False) for key in keys)
            recent.update(dict.fromkeys(keys, True))
            while len(recent) > slots:
                recent.popitem(last=False)
    return hits / trace.numel()


def trace_of(layers: int, experts: int, top_k: int, locality: float) -> Tensor:
    """A layer's r-th most recent expert has the weight `r ** -locality`, so 0 is uniform."""
    generator = torch.Generator().manual_seed(0)
    by_recency = torch.arange(experts).repeat(layers, 1)
    weights = (torch.arange(1.0, experts + 1) ** -locality).repeat(layers, 1)
    steps = []
    for _ in range(STEPS):
        ranks = weights.multinomial(top_k, generator=generator)
        steps.append(by_recency.gather(1, ranks))
        is_unused = torch.ones_like(by_recency).scatter(1, ranks, 0)
        by_recency = by_recency.gather(1, is_unused.argsort(stable=True))
    return torch.stack(steps).int()


def trace_with_hit_rate(layers: int, experts: int, top_k: int, slots: int, rate: float) -> Tensor:
    low, high = 0.0, 4.0
    for _ in range(9):
        locality = (low + high) / 2
        trace = trace_of(layers, experts, top_k, locality)
        low, high = (locality, high) if lru_hit_rate(trace, slots) < rate else (low, locality)
    return trace
