"""The one place where vLLM is changed: the call in which an expert layer gets its method.

Every quantization config passes through that call, including those of mixed precision and those
that a model brings along. Replacing the registered configs instead would miss some in silence.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

import ragtile
from ragtile.integrations._engines import CannotServeError
from ragtile.integrations.vllm._method import LOG, adopt, check_interfaces
from ragtile.integrations.vllm._plan import check_engine, make_plan

_without_kernel_choice: Callable[[], contextlib.AbstractContextManager[None]]
try:
    from vllm.model_executor.layers.quantization.online import requantization

    _without_kernel_choice = requantization.skip_checkpoint_backend_selection
except ImportError:  # vLLM 0.26 always chooses a kernel, which `adopt` then replaces
    _without_kernel_choice = contextlib.nullcontext


def _offer(layer: Any, name: str, make_method: Callable[[], Any]) -> Any:
    try:
        if type(layer)._get_quant_method is not RoutedExperts._get_quant_method:
            raise CannotServeError(f"{type(layer).__name__} chooses its own kernels")
        check_engine(layer.moe_config)
        # vLLM raises if none of its own kernels fits, as in batch-invariant mode for some formats.
        with _without_kernel_choice():
            method = make_method()
        plan = make_plan(layer, method)
    except CannotServeError as reason:
        LOG.decline(name, reason)
    else:
        LOG.serve(name, plan.layout.label, plan.options["activation_format"])
        return adopt(method, plan)
    return make_method()


def install() -> None:
    original = RoutedExperts._get_quant_method
    if getattr(original, "offers_to_ragtile", False):
        return
    parameters = list(inspect.signature(original).parameters)
    if parameters != ["self", "prefix", "quant_config", "moe_config"]:
        raise AttributeError(f"RoutedExperts._get_quant_method takes {parameters}")
    check_interfaces()

    @functools.wraps(original)
    def get_quant_method(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        return _offer(self, prefix, lambda: original(self, prefix, quant_config, moe_config))

    vars(get_quant_method)["offers_to_ragtile"] = True
    # These variables key vLLM's cache of compiled graphs. A graph that was traced without ragtile
    # may pad the hidden states for another kernel.
    envs.environment_variables["RAGTILE_VLLM"] = lambda: ragtile.__version__
    RoutedExperts._get_quant_method = get_quant_method
