"""Where vLLM is changed: as an expert layer gets its method, after a load, and among its passes.

Every quantization config passes through the first, including those of mixed precision and those
that a model brings along. Replacing the registered configs instead would miss some in silence.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import base_loader

import ragtile
from ragtile.integrations._engines import (
    EXPERT_CACHE,
    FP8_ACTIVATIONS,
    PORTABLE_KERNELS,
    CannotServeError,
    expert_cache_bytes,
)
from ragtile.integrations._wrapping import Method, wrap
from ragtile.integrations.vllm._cached_layer import adopt_with_cache
from ragtile.integrations.vllm._fusion import FusionPass
from ragtile.integrations.vllm._method import LOG, adopt, check_interfaces
from ragtile.integrations.vllm._model import process_weights
from ragtile.integrations.vllm._operators import register_operators
from ragtile.integrations.vllm._plan import check_engine, make_plan

_without_kernel_choice: Callable[[], contextlib.AbstractContextManager[None]]
try:
    from vllm.model_executor.layers.quantization.online import requantization

    _without_kernel_choice = requantization.skip_checkpoint_backend_selection
except ImportError:  # vLLM 0.26 always chooses a kernel, which `adopt` then replaces
    _without_kernel_choice = contextlib.nullcontext


def _chooses_own_kernels(layer: Any) -> bool:
    return type(layer)._get_quant_method is not RoutedExperts._get_quant_method


def _without_kernel(make_method: Callable[[], Any]) -> Any:
    """vLLM raises if none of its own kernels fits, as in batch-invariant mode for some formats."""
    try:
        with _without_kernel_choice():
            return make_method()
    except AssertionError:  # with one integer scale in each row, it asserts that it chose Marlin
        return make_method()


def _decline(name: str, reason: CannotServeError) -> None:
    if expert_cache_bytes() is not None:
        raise ValueError(f"{EXPERT_CACHE} is set, but {name} cannot use the cache: {reason}")
    LOG.decline(name, reason)


def _offer(original: Method, layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    make_method = functools.partial(original, layer, prefix, quant_config, moe_config)
    if _chooses_own_kernels(layer):
        return make_method()
    has_cache = expert_cache_bytes() is not None
    try:
        check_engine(layer.moe_config)
        method = _without_kernel(make_method)
        plan = make_plan(layer, method, any_kernels=has_cache)  # The link then limits the speed.
    except CannotServeError as reason:
        _decline(prefix, reason)
    else:
        LOG.serve("expert layer", prefix, plan.layout.label, plan.options["activation_format"])
        return (adopt_with_cache if has_cache else adopt)(method, plan)
    return make_method()


def _initialize(original: Method, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    if _chooses_own_kernels(layer):  # it may never have called the hook
        reason = CannotServeError(f"{type(layer).__name__} chooses its own kernels")
        _decline(layer.layer_name, reason)


def _add_pass(original: Method, manager: Any, config: Any) -> None:
    """The configuration has room for one custom pass, which stays the user's."""
    original(manager, config)
    manager.add(FusionPass())


@functools.cache
def install() -> None:
    parameters = list(inspect.signature(RoutedExperts._get_quant_method).parameters)
    if parameters != ["self", "prefix", "quant_config", "moe_config"]:
        raise AttributeError(f"RoutedExperts._get_quant_method takes {parameters}")
    check_interfaces()
    # These variables key vLLM's cache of compiled graphs. A graph that was traced without ragtile
    # may pad the hidden states for another kernel.
    envs.environment_variables["RAGTILE_VLLM"] = lambda: (
        f"{ragtile.__version__}-{FusionPass().uuid()}"
    )
    # They are also the variables that vLLM copies to Ray's workers.
    envs.environment_variables[FP8_ACTIVATIONS] = lambda: os.environ.get(FP8_ACTIVATIONS)
    envs.environment_variables[PORTABLE_KERNELS] = lambda: os.environ.get(PORTABLE_KERNELS)
    envs.environment_variables[EXPERT_CACHE] = lambda: expert_cache_bytes() is not None
    wrap(RoutedExperts, "_get_quant_method", _offer)
    wrap(RoutedExperts, "__init__", _initialize)
    register_operators()
    wrap(base_loader, "process_weights_after_loading", process_weights)
    wrap(PostGradPassManager, "configure", _add_pass)
