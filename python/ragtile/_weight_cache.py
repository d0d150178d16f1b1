"""Quantized weights for reuse between optimizer steps, and the guards against a stale copy."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ragtile._checks import FLOATS, check_like
from ragtile._formats import ceil_div
from ragtile._library import define
from ragtile._training_operators import SQUARES, quantize_both_ways, quantize_both_ways_into

_SAMPLES_A_SIDE = 16
_STALE = "the weight has changed since its WeightCache was refreshed; refresh it after each step"


def check_weight(name: str, weight: Tensor) -> None:
    check_like(name, weight, FLOATS, {"G": None, "N": None, "K": None})


def _sample(weight: Tensor) -> Tensor:
    """A grid of each matrix's elements, as integers so that NaN equals itself."""
    rows, columns = (max(ceil_div(size, _SAMPLES_A_SIDE), 1) for size in weight.shape[1:])
    bits = torch.int32 if weight.element_size() == 4 else torch.int16
    return weight.detach()[:, ::rows, ::columns].view(bits)


def _layout(weight: Tensor) -> tuple[object, ...]:
    return weight.shape, weight.dtype, weight.device


def _stamp(weight: Tensor) -> tuple[object, ...]:
    return _layout(weight), weight.data_ptr(), None if weight.is_inference() else weight._version


class WeightCache:
    """A weight with its FP8 copies. Pass it in place of the weight, which still gets the gradient.

    Call `refresh` whenever the weight has changed. A stale copy raises, or, where the host cannot
    know of the change, turns a GPU's results into NaN.
    """

    def __init__(self, weight: Tensor) -> None:
        check_weight("weight", weight)
        self._weight = weight
        self._stamp: tuple[object, ...] | None = None
        self._allocate()

    @property
    def weight(self) -> Tensor:
        return self._weight

    def refresh(self) -> None:
        """Quantizes the weight again, into the same memory, so that captured graphs stay valid."""
        if self._layout != _layout(self._weight):
            self._allocate()
            return
        quantize_both_ways_into(self._copies, self._weight.detach(), None, SQUARES, SQUARES)
        torch.autograd.graph.increment_version(self._copies)  # a pending backward pass must fail
        self._sample.copy_(_sample(self._weight))
        self._stamp = _stamp(self._weight)

    @torch.inference_mode(False)  # the copies may yet be saved for a backward pass
    def _allocate(self) -> None:
        self._copies = quantize_both_ways(self._weight.detach(), None, SQUARES, SQUARES)
        self._sample = _sample(self._weight).clone()
        self._layout = _layout(self._weight)
        self._stamp = _stamp(self._weight)
        _CACHES[self._sample.data_ptr()] = self
        _watch_optimizers()

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, (self._weight,)


# By the address of the sample, which is all that an operator in a compiled graph is told.
_CACHES: weakref.WeakValueDictionary[int, WeightCache] = weakref.WeakValueDictionary()


def _expire_stepped(optimizer: Optimizer, *_: object) -> None:
    """Fused optimizers leave a tensor's version alone."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    stepped = {id(parameter) for parameter in parameters if parameter.grad is not None}
    for cache in _CACHES.values():
        if id(cache.weight) in stepped:
            cache._stamp = None


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_expire_stepped)


def _run_guard(offs: Tensor, weight: Tensor, sample: Tensor) -> Tensor:
    cache = _CACHES.get(sample.data_ptr())
    if cache is not None and cache._sample is sample and cache._stamp != _stamp(cache.weight):
        raise ValueError(_STALE)
    # The host sees no write through `.data`, by another library's kernel or in a graph's replay.
    fresh = (_sample(weight) == sample).all()
    if weight.device.type == "cpu" and not fresh:
        raise ValueError(_STALE)
    return torch.where(fresh, offs, -1)


_guard = define(
    "guard_offsets",
    "(Tensor offs, Tensor weight, Tensor sample) -> Tensor",
    _run_guard,
    lambda offs, *_: offs.new_empty(offs.shape),
)


def guarded_offsets(cache: WeightCache, offs: Tensor) -> Tensor:
    """`offs` if the cache is fresh. If not, it raises or returns offsets that make a GEMM NaN."""
    if cache._layout != _layout(cache.weight):
        raise ValueError(_STALE)
    guarded: Tensor = _guard(offs, cache.weight.detach(), cache._sample)
    return guarded


def attach_cache(module: torch.nn.Module, name: str) -> None:
    """Gives the module a fresh cache of its parameter `name`, outside its state dict."""
    weight, cache = getattr(module, name), getattr(module, f"_{name}_cache", None)
    if cache is not None and cache.weight is weight:
        cache.refresh()
    else:
        setattr(module, f"_{name}_cache", WeightCache(weight))


def cached_or_plain(module: torch.nn.Module, name: str) -> Tensor | WeightCache:
    weight: Tensor = getattr(module, name)
    cache: WeightCache | None = getattr(module, f"_{name}_cache", None)
    if cache is not None and cache.weight is not weight:
        raise ValueError(f"{name} has been replaced since it was cached; call cache_weights again")
    return weight if cache is None else cache
