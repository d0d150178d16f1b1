"""The operator that keeps a stale `WeightCache` from giving a result."""

import weakref
from typing import Protocol

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.registry import define_filling
from ragtile._tensor.formats import ceil_div

STALE = (
    "the weight has changed since its WeightCache was refreshed; "
    "call refresh, or the module's cache_weights, after such a change"
)
_SAMPLES_A_SIDE = 16


class Cache(Protocol):
    _source: Tensor
    _sample: Tensor

    def _is_stale(self) -> bool: ...

    def _expect_step(self) -> None: ...

    def _expire(self) -> None: ...


# The key is the address of the sample, which is all that an operator in a compiled graph is told.
CACHES: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()


def sample_of(weight: Tensor) -> Tensor:
    """A grid of each matrix's elements."""
    _, rows, columns = weight.shape
    down, across = ceil_div(rows, _SAMPLES_A_SIDE) or 1, ceil_div(columns, _SAMPLES_A_SIDE) or 1
    return weight.detach()[:, ::down, ::across]


def _compare_sample(out: Tensor, numbers: Tensor, weight: Tensor, sample: Tensor) -> None:
    cache = CACHES.get(sample.data_ptr())
    if cache is not None and cache._sample is sample and cache._is_stale():
        raise ValueError(STALE)
    # The version misses writes through `.data`, by another library's kernel or in a graph's replay.
    if not weight.is_cpu:
        _native.check_staleness(out, numbers, sample_of(weight), sample)
    elif torch.allclose(sample_of(weight), sample, rtol=0, atol=0, equal_nan=True):
        out.copy_(numbers)
    else:
        raise ValueError(STALE)


check_staleness = define_filling(
    "check_staleness",
    "(Tensor numbers, Tensor weight, Tensor sample) -> Tensor",
    lambda numbers, *_: numbers.new_empty(numbers.shape),
    _compare_sample,
)
