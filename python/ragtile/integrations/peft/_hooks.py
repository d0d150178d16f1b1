"""Wraps the few methods of PEFT that assume a plain weight. It has no registry for them."""

import functools
import inspect
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import LoraModel, PeftModel, PeftType
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import nn

from ragtile.checkpoints import replacing
from ragtile.integrations._layers.experts import is_fp8, is_on_ragtile, stack_names, uses_ragtile
from ragtile.integrations._layers.quantized import uncounted_weights, without_cached_state
from ragtile.integrations._layers.unfused import LowRank, adapted
from ragtile.integrations._wrapping import Method, wrap
from ragtile.integrations.peft._layers import (
    check_mergeable,
    check_modules_to_save,
    check_target,
    is_quantized,
    is_stack,
    is_transposed,
    looking_plain,
    stand_in,
)
from ragtile.nn import QuantizedLinear, cache_weights


def _cache_base(experts: Any) -> None:
    """Caches the weights, unless the user has chosen or they are not in memory."""
    # DeepSpeed gathers a sharded weight into the same parameter.
    if is_fp8(experts) or experts.down_proj.is_meta or hasattr(experts.down_proj, "ds_id"):
        return
    for name in stack_names(experts):
        if not hasattr(experts, f"_{name}_cache"):
            cache_weights(experts, name, transposed=bool(experts.is_transposed))


def _inject_adapter(
    original: Method, tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    config = tuner.peft_config[adapter_name]
    if config.peft_type != PeftType.LORA:  # AdaLoRA inherits this method.
        original(tuner, model, adapter_name, *args, **kwargs)
        return
    check_modules_to_save(config, model)
    with looking_plain(model):
        original(tuner, model, adapter_name, *args, **kwargs)
    for module in model.modules():
        if isinstance(module, ParamWrapper) and is_on_ragtile(module.base_layer):
            _cache_base(module.base_layer)


def _create_and_replace(
    original: Method, tuner: Any, config: Any, name: str, target: Any, *args: Any, **kwargs: Any
) -> None:
    layer = target.get_base_layer() if isinstance(target, LoraLayer) else target
    check_target(config, kwargs.get("current_key", args[0]), layer, kwargs.get("parameter_name"))
    original(tuner, config, name, target, *args, **kwargs)


def _check_merge_allowed(original: Method, tuner: Any) -> None:
    check_mergeable(tuner.model)
    original(tuner)


def _device_and_dtype(original: Method, adapter: Any, layer: nn.Module) -> Any:
    if isinstance(layer, QuantizedLinear):
        return layer.weight.device, getattr(layer.weight, "dtype", None)
    return original(adapter, layer)


def _get_param(original: Method, wrapper: Any) -> Any:
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    is_codes = is_stack(layer, name) and is_quantized(layer)
    return stand_in(layer, name) if is_codes else original(wrapper)


def _factors(wrapper: Any, adapter: str) -> LowRank:
    experts = wrapper.num_experts
    a = wrapper.lora_A[adapter].weight.unflatten(0, (experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, experts)).permute(2, 0, 1)
    # PEFT takes Llama 4's [E, K, N] for [E, N, K], so that its A is on the output's side.
    if wrapper._did_swap_in_out_features == is_transposed(wrapper.get_base_layer()):
        a, b = b.mT, a.mT
    return LowRank(a, b, wrapper.scaling[adapter])


def _activate_lora(original: Method, wrapper: Any, active: Sequence[str]) -> Any:
    """PEFT would add the adapters to the stack, which would then be quantized again."""
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    if not is_stack(layer, name):
        return original(wrapper, active)
    factors = [_factors(wrapper, adapter) for adapter in active if adapter in wrapper.lora_A]
    return adapted(layer, name, factors)


def _count_parameters(original: Method, model: Any) -> tuple[int, int]:
    trainable, total = original(model)
    return trainable, total + uncounted_weights(model)


def _save_pretrained(original: Method, model: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    if not (uses_ragtile(model) and call.arguments.get("is_main_process", True)):
        original(model, *args, **kwargs)
        return
    card = Path(call.arguments["save_directory"], "README.md")
    with replacing(card.parent) as staged:
        if card.exists():  # PEFT adds to it.
            shutil.copyfile(card, staged / card.name)
        call.arguments["save_directory"] = str(staged)
        original(*call.args, **call.kwargs)


_HOOKS: tuple[tuple[type, str, Method], ...] = (
    (PeftModel, "save_pretrained", _save_pretrained),
    (PeftModel, "save_pretrained", without_cached_state),
    (PeftModel, "load_adapter", without_cached_state),
    (PeftModel, "get_nb_trainable_parameters", _count_parameters),
    (LoraModel, "inject_adapter", _inject_adapter),
    (LoraModel, "_create_and_replace", _create_and_replace),
    (LoraModel, "_check_merge_allowed", _check_merge_allowed),
    (LoraLayer, "_get_base_layer_device_and_dtype", _device_and_dtype),
    (ParamWrapper, "get_param", _get_param),
    (ParamWrapper, "_activate_lora", _activate_lora),
)


@functools.cache
def install() -> None:
    for owner, name, _ in _HOOKS:
        if not hasattr(owner, name):
            raise ImportError(f"this PEFT has no {owner.__name__}.{name}, which ragtile extends")
    for hook in _HOOKS:
        wrap(*hook)
