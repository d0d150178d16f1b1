"""Quantized weights for reuse between optimizer steps."""

import functools
from collections import OrderedDict
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ragtile._ops.staleness import CACHES, STALE, Cache, check_staleness, sample_of
from ragtile._ops.training import BothWays, quantize_both_ways, quantize_both_ways_into
from ragtile._tensor.checks import FLOATS, check_flag, check_like
from ragtile._tensor.formats import FP8_128X128

if TYPE_CHECKING:
    from ragtile._training.automatic import Reuse


def check_weight(weight: Tensor) -> None:
    check_like("weight", weight, FLOATS, {"G": None, "N": None, "K": None})


def _layout(weight: Tensor) -> tuple[object, ...]:
    return weight.shape, weight.dtype, weight.device


def check_trackable(weight: Tensor) -> None:
    if type(weight) not in (Tensor, torch.nn.Parameter) or weight.is_meta:
        kind = "on the meta device" if weight.is_meta else f"a {type(weight).__name__}"
        raise TypeError(
            f"weight is {kind}; only a whole tensor that stays in memory can be cached. For a "
            "sharded module, use cache_weights(automatic=True) or ragtile.nn.gather_in_fp8"
        )
    if weight.grad_fn is not None or (weight._base is not None and weight._base.requires_grad):
        raise ValueError(
            "weight is computed from a parameter, and would not follow its updates; "
            "cache the parameter itself, with transposed=True if it is [G, K, N]"
        )


class WeightCache:
    """A weight with its FP8 copies. Pass it in place of the weight, which still gets the gradient.

    Call `refresh` whenever the weight has changed. A stale copy raises, or, where the host cannot
    know of the change, turns what a GPU computes from the changed matrices into NaN.
    """

    _stamp: tuple[object, ...] | None  # None once an optimizer has stepped the weight

    def __init__(self, weight: Tensor, *, transposed: bool = False, backward: bool = True) -> None:
        """With `transposed`, the weight is stored as `[G, K, N]`. Without `backward`, the copy that
        an input's gradient needs is left out."""
        check_weight(weight)
        check_flag("transposed", transposed)
        check_flag("backward", backward)
        check_trackable(weight)
        self._source, self._transposed, self._backward = weight, transposed, backward
        self._allocate()

    @property
    def _formats(self) -> tuple[str, str | None]:
        return FP8_128X128, FP8_128X128 if self._backward else None

    @property
    def weight(self) -> Tensor:
        """As `[G, N, K]`."""
        return self._source.mT if self._transposed else self._source

    def refresh(self) -> None:
        """Quantizes the weight again, into the same memory, so that captured graphs stay valid."""
        if self._layout != _layout(self.weight):
            self._allocate()
            return
        self._quantize()
        torch.autograd.graph.increment_version(self._copies)  # A pending backward pass must fail.
        self._sample.copy_(sample_of(self.weight))
        self._stamp = self._current_stamp()

    def _new_copies(self) -> BothWays:
        return quantize_both_ways(self.weight.detach(), None, *self._formats)

    def _quantize(self) -> None:
        quantize_both_ways_into(self._copies, self.weight.detach(), None, *self._formats)

    @torch.inference_mode(False)  # The copies may later be saved for a backward pass.
    def _allocate(self) -> None:
        check_weight(self.weight)  # A cast may have changed it since it was cached.
        self._copies = self._new_copies()
        self._sample = sample_of(self.weight).clone()
        self._layout = _layout(self.weight)
        self._stamp = self._current_stamp()
        # Compiled CUDA graphs would otherwise copy these on every replay.
        for tensor in (*self._copies, self._sample):
            torch._dynamo.mark_static_address(tensor)
        CACHES[self._sample.data_ptr()] = self
        _watch_optimizers()

    def _current_stamp(self) -> tuple[object, ...]:
        weight = self.weight
        version = None if weight.is_inference() else weight._version
        return _layout(weight), weight.data_ptr(), version

    def _is_stale(self) -> bool:
        return self._stamp != self._current_stamp()

    def _expect_step(self) -> None:
        """An optimizer that holds the weight begins a step."""

    def _expire(self) -> None:
        self._stamp = None

    def __getstate__(self) -> tuple[Tensor, bool, bool]:
        return self._source, self._transposed, self._backward

    def __setstate__(self, state: tuple[Tensor, bool, bool]) -> None:
        self._source, self._transposed, self._backward = state
        self._allocate()


def _caches_of(optimizer: Optimizer) -> list[Cache]:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    caches = (reference() for reference in CACHES.valuerefs())  # a copy, as threads may add some
    return [cache for cache in caches if cache is not None and id(cache._source) in held]


def _expire_stepped(optimizer: Optimizer, *_: object) -> None:
    """A fused optimizer changes a tensor without changing its version."""
    for cache in _caches_of(optimizer):
        if cache._source.grad is not None:
            cache._expire()


def _hook_optimizer(optimizer: Optimizer, *_: object) -> None:
    """Makes `_expire_stepped` the first post hook, since any other may refresh a cache."""
    for cache in _caches_of(optimizer):
        cache._expect_step()
    hooks = cast("OrderedDict[int, object]", optimizer._optimizer_step_post_hooks)
    if _expire_stepped not in hooks.values():
        hooks.move_to_end(optimizer.register_step_post_hook(_expire_stepped).id, last=False)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_hook_optimizer)


def poisoned_if_stale(cache: WeightCache, numbers: Tensor) -> Tensor:
    """A copy of offsets or scales. A stale cache raises, or on a GPU makes them -1 or NaN."""
    weight = cache.weight.detach()
    if cache._layout != _layout(weight):
        raise ValueError(STALE)
    result: Tensor = check_staleness(numbers.unsqueeze(-1).flatten(1), weight, cache._sample)
    return result.view(numbers.shape)


def uncached(weight: Tensor | WeightCache) -> Tensor:
    return weight.weight if isinstance(weight, WeightCache) else weight


def cache_of(module: torch.nn.Module, name: str) -> "WeightCache | Reuse | None":
    cache: WeightCache | Reuse | None = getattr(module, f"_{name}_cache", None)
    return cache


def store_cache(module: torch.nn.Module, name: str, cache: "WeightCache | Reuse | None") -> None:
    """It is outside the module's state dict."""
    old = cache_of(module, name)
    if old is not None and not isinstance(old, WeightCache):
        old.check_removable(name)
    setattr(module, f"_{name}_cache", cache)


def set_cache(
    module: torch.nn.Module,
    name: str,
    enabled: bool,
    *,
    transposed: bool = False,
    backward: bool = True,
) -> None:
    """Gives the module a fresh cache of parameter `name`, or none. An automatic one stays so."""
    check_flag("enabled", enabled)
    weight, cache = getattr(module, name), cache_of(module, name)
    if not enabled:
        store_cache(module, name, None)
    elif cache is not None and not isinstance(cache, WeightCache):
        cache.refresh(weight)
    elif cache is not None and cache._source is weight and cache._backward == backward:
        cache.refresh()
    else:
        store_cache(module, name, WeightCache(weight, transposed=transposed, backward=backward))


def replaced(name: str) -> ValueError:
    return ValueError(
        f"{name} has been replaced since it was cached; call cache_weights again, "
        "or with enabled=False if it is replaced on every call"
    )


def cached_or_plain(
    module: torch.nn.Module, name: str, transposed: bool = False
) -> Tensor | WeightCache:
    weight: Tensor = getattr(module, name)
    cache = cache_of(module, name)
    if cache is None:
        return weight.mT if transposed else weight
    if not isinstance(cache, WeightCache):
        return cache.weights(name, weight)
    if cache._source is not weight:
        raise replaced(name)
    return cache
