"""A module's standing request to have a weight quantized once for each optimizer step."""

from typing import Any

import torch
from torch import Tensor

from ragtile._tensor.checks import FLOATS, check_flag, check_tensor
from ragtile._tensor.distributed import is_dtensor, local_part
from ragtile._training.fsdp import Fp8Gather, gather_for, offer_hooks
from ragtile._training.gathered import GatheredWeight
from ragtile._training.weight_cache import WeightCache


class ModuleCache:
    """It keeps a cache until FSDP2 takes the parameter, and the all-gather hooks from then on."""

    def __init__(self, transposed: bool, backward: bool, parameter: Tensor | None = None) -> None:
        self._transposed, self._backward = transposed, backward
        self._parameter = parameter
        self._cache: WeightCache | None = None
        self._is_sharded = False
        self._gather: Fp8Gather | None = None
        offer_hooks(_hooks_for)

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            ModuleCache,
            (self._transposed, self._backward, self._parameter),
            {"_cache": self._cache},
        )

    def refresh(self, parameter: Tensor) -> None:
        if self._is_sharded:
            self.refresh_gather()
        elif self._cache is not None and self._parameter is parameter:
            self._cache.refresh()
        elif parameter.is_meta or is_dtensor(parameter):  # FSDP2 may yet take it.
            self._parameter, self._cache = parameter, None
        else:
            self._start_cache(parameter)

    def refresh_gather(self) -> None:
        if self._gather is not None:
            self._gather.refresh()

    def hooks(self, state: Any) -> Fp8Gather | None:
        if not self._is_sharded:
            self._parameter, self._cache, self._is_sharded = None, None, True
            self._gather = gather_for(state, self._transposed)
        return self._gather

    def _for(self, weight: Tensor) -> WeightCache | None:
        """The cache of what the module holds during a forward pass, unless that is not its own."""
        if self._is_sharded or isinstance(weight, GatheredWeight) or weight.is_meta:
            return None
        if self._stands_for_parameter(weight):
            assert self._parameter is not None
            return self._cache or self._start_cache(self._parameter)
        is_parameter = isinstance(weight, torch.nn.Parameter) and weight.is_leaf
        if is_parameter and not torch.compiler.is_compiling():
            return self._start_cache(weight)
        return None

    def _stands_for_parameter(self, weight: Tensor) -> bool:
        if weight is self._parameter:
            return True
        # transformers puts a DTensor's local tensor in its place during the forward pass.
        with torch.no_grad():
            is_local = is_dtensor(self._parameter) and not is_dtensor(weight)
            return is_local and weight.is_set_to(local_part(self._parameter))

    @torch._compile._disable_dynamo
    def _start_cache(self, parameter: Tensor) -> WeightCache:
        self._cache = None  # Its memory is free for the new one.
        self._cache = WeightCache(parameter, transposed=self._transposed, backward=self._backward)
        self._parameter = parameter
        return self._cache


def _cache_of(module: torch.nn.Module, name: str) -> Any:
    """It is outside the state dict. A pickle of release 0.2 may have a `WeightCache` here."""
    return getattr(module, f"_{name}_cache", None)


def _hooks_for(module: torch.nn.Module, name: str, state: Any) -> Fp8Gather | None:
    cache = _cache_of(module, name)
    return cache.hooks(state) if isinstance(cache, ModuleCache) else None


def _replace(module: torch.nn.Module, name: str, cache: ModuleCache | None) -> None:
    gather = getattr(_cache_of(module, name), "_gather", None)
    if gather is not None and gather.has_run:
        raise ValueError(f"FSDP2 has gathered {name} in FP8, and cannot change that any more")
    setattr(module, f"_{name}_cache", cache)


def _request(module: torch.nn.Module, name: str, transposed: bool, backward: bool) -> ModuleCache:
    check_flag("transposed", transposed)
    check_flag("backward", backward)
    parameter = module._parameters.get(name)
    if parameter is None:
        raise ValueError(f"{type(module).__name__} has no parameter {name!r} of its own")
    check_tensor(name, parameter, FLOATS)
    if parameter.dim() < 3:
        raise ValueError(f"{name} has shape {list(parameter.shape)}; it must be [G, ..., N, K]")
    cache = _cache_of(module, name)
    if isinstance(cache, ModuleCache) and (cache._transposed, cache._backward) == (
        transposed,
        backward,
    ):
        return cache
    _replace(module, name, cache := ModuleCache(transposed, backward))
    return cache


def cache_weights(
    module: torch.nn.Module,
    *names: str,
    enabled: bool = True,
    transposed: bool = False,
    backward: bool = True,
) -> None:
    """Gives these parameters of `module` a cache, which `cached` finds. FSDP2 gathers them in FP8.

    Args:
        module: the module that holds the parameters itself.
        names: parameters of shape `[G, N, K]`.
        enabled: with False, drops their caches.
        transposed: they are stored as `[G, K, N]`.
        backward: as in `WeightCache`.
    """
    check_flag("enabled", enabled)
    for name in names:
        if enabled:
            _request(module, name, transposed, backward).refresh(getattr(module, name))
        else:
            _replace(module, name, None)


def cached(module: torch.nn.Module, name: str, *, transposed: bool = False) -> Tensor | WeightCache:
    """What to pass to `moe` or `grouped_linear` for a parameter: its cache, or else the weight."""
    weight: Tensor = getattr(module, name)
    cache = _cache_of(module, name)
    found: WeightCache | None = None if cache is None else cache._for(weight)
    if found is not None:
        return found
    local: Tensor = local_part(weight)
    return local.mT if transposed else local


def gather_in_fp8(module: torch.nn.Module, *names: str, transposed: bool = False) -> None:
    """Has FSDP2 gather these parameters of `module` in FP8, quantized once for each optimizer step.

    Call it before or after `fully_shard`, but before the first forward pass. During that pass, only
    `moe` and `grouped_linear` can read the parameters. Without FSDP2, it changes nothing.

    Args:
        module: the module that holds the parameters itself.
        names: parameters of shape `[G, N, K]`, or `[G, ..., K]` if the module flattens them.
        transposed: they are stored as `[G, K, N]`, and the module passes their `mT`.
    """
    if not names:
        raise TypeError("no parameter is named; call it as gather_in_fp8(module, 'weight')")
    for name in names:
        _request(module, name, transposed, backward=True).refresh_gather()
