"""A module's standing request to have a weight quantized once for each optimizer step."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ragtile._tensor.checks import FLOATS, check_flag, check_tensor
from ragtile._training.cache import AutomaticCache, is_dtensor, local_part
from ragtile._training.fsdp import Fp8Gather, gather_for, offer_hooks
from ragtile._training.gathered import GatheredWeight
from ragtile._training.weight_cache import WeightCache, cache_of, replaced, set_cache, store_cache


class Reuse:
    """It keeps a cache until FSDP2 takes the parameter, and the all-gather hooks from then on."""

    def __init__(self, transposed: bool, backward: bool, parameter: Tensor | None = None) -> None:
        self._transposed, self._backward = transposed, backward
        self._parameter = parameter
        self._cache: AutomaticCache | None = None
        self._is_sharded = False
        self._gather: Fp8Gather | None = None
        offer_hooks(_hooks_for)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reuse, (self._transposed, self._backward, self._parameter), {"_cache": self._cache}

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

    def weights(self, name: str, weight: Tensor) -> Tensor | WeightCache:
        """What to multiply by, given what the module holds under `name` during a forward pass."""
        if self._is_sharded or isinstance(weight, GatheredWeight):
            local: Tensor = local_part(weight)
            return local.mT if self._transposed else local
        parameter = self._parameter_behind(name, weight)
        if self._cache is None or parameter is not self._parameter:
            return self._start_cache(parameter)
        if not torch.compiler.is_compiling():
            self._cache.follow()
        return self._cache

    def hooks(self, state: Any) -> Fp8Gather | None:
        if not self._is_sharded:
            self._parameter, self._cache, self._is_sharded = None, None, True
            self._gather = gather_for(state, self._transposed)
        return self._gather

    def check_removable(self, name: str) -> None:
        if self._gather is not None and self._gather.has_run:
            raise ValueError(f"FSDP2 has gathered {name} in FP8, and cannot change that any more")

    def _parameter_behind(self, name: str, weight: Tensor) -> Tensor:
        if weight is self._parameter:
            return weight
        # transformers puts a DTensor's local tensor in its place during the forward pass.
        if self._parameter is not None and is_dtensor(self._parameter) and not is_dtensor(weight):
            with torch.no_grad():
                if weight.is_set_to(local_part(self._parameter)):
                    return self._parameter
        if isinstance(weight, torch.nn.Parameter) and weight.is_leaf:
            return weight
        raise replaced(name)

    @_disable_dynamo
    def _start_cache(self, parameter: Tensor) -> AutomaticCache:
        self._cache = None  # Its memory is free for the new one.
        self._cache = AutomaticCache(parameter, self._transposed, self._backward)
        self._parameter = parameter
        return self._cache


def _hooks_for(module: torch.nn.Module, name: str, state: Any) -> Fp8Gather | None:
    reuse = cache_of(module, name)
    return reuse.hooks(state) if isinstance(reuse, Reuse) else None


def _request(module: torch.nn.Module, name: str, transposed: bool, backward: bool) -> Reuse:
    check_flag("transposed", transposed)
    check_flag("backward", backward)
    parameter = module._parameters.get(name)
    if parameter is None:
        raise ValueError(f"{type(module).__name__} has no parameter {name!r} of its own")
    check_tensor(name, parameter, FLOATS)
    if parameter.dim() < 3:
        raise ValueError(f"{name} has shape {list(parameter.shape)}; it must be [G, ..., N, K]")
    reuse = cache_of(module, name)
    if not isinstance(reuse, Reuse) or (reuse._transposed, reuse._backward) != (
        transposed,
        backward,
    ):
        reuse = Reuse(transposed, backward)
        store_cache(module, name, reuse)
    return reuse


def cache_automatically(
    module: torch.nn.Module, name: str, *, transposed: bool = False, backward: bool = True
) -> None:
    """For a module that reads the parameter through `cached_or_plain`."""
    _request(module, name, transposed, backward).refresh(getattr(module, name))


def cache_parameter(module: torch.nn.Module, name: str, enabled: bool, automatic: bool) -> None:
    check_flag("enabled", enabled)
    check_flag("automatic", automatic)
    if enabled and automatic:
        cache_automatically(module, name)
    else:
        set_cache(module, name, enabled)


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
