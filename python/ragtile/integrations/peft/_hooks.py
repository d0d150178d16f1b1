"""Wraps the few methods of PEFT that assume a plain weight. It has no registry for them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from peft import LoraModel, PeftType
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import nn

from ragtile._training.weight_cache import cache_of, set_cache
from ragtile.integrations.peft._layers import (
    is_quantized,
    is_stack,
    is_transposed,
    looking_plain,
    stand_in,
)
from ragtile.integrations.peft._refusals import check_mergeable, check_modules_to_save, check_target
from ragtile.integrations.transformers._implementation import cache_lora_base, is_on_ragtile
from ragtile.integrations.transformers._low_rank import LowRank, adapted
from ragtile.nn import QuantizedLinear

_Method = Callable[..., Any]


def _inject_adapter(
    original: _Method, tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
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
            cache_lora_base(module.base_layer)


def _create_and_replace(
    original: _Method, tuner: Any, config: Any, name: str, target: Any, *args: Any, **kwargs: Any
) -> None:
    layer = target.get_base_layer() if isinstance(target, LoraLayer) else target
    check_target(config, kwargs.get("current_key", args[0]), layer, kwargs.get("parameter_name"))
    original(tuner, config, name, target, *args, **kwargs)


def _check_merge_allowed(original: _Method, tuner: Any) -> None:
    check_mergeable(tuner.model)
    original(tuner)


def _device_and_dtype(original: _Method, adapter: Any, layer: nn.Module) -> Any:
    if isinstance(layer, QuantizedLinear):
        return layer.weight.device, getattr(layer.weight, "dtype", None)
    return original(adapter, layer)


def _get_param(original: _Method, wrapper: Any) -> Any:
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


def _activate_lora(original: _Method, wrapper: Any, active: Sequence[str]) -> Any:
    """PEFT would add the adapters to the stack, which would then be quantized again."""
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    if not is_stack(layer, name):
        return original(wrapper, active)
    factors = [_factors(wrapper, adapter) for adapter in active if adapter in wrapper.lora_A]
    return adapted(layer, name, factors)


def _write_weight(original: _Method, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT merges through `.data`, which a cache cannot see."""
    original(wrapper, *args, **kwargs)
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    if cache_of(layer, name) is not None:
        set_cache(layer, name, True, transposed=is_transposed(layer))


def _wrap(owner: type, name: str, hook: _Method) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, method)


_HOOKS: tuple[tuple[type, str, _Method], ...] = (
    (LoraModel, "inject_adapter", _inject_adapter),
    (LoraModel, "_create_and_replace", _create_and_replace),
    (LoraModel, "_check_merge_allowed", _check_merge_allowed),
    (LoraLayer, "_get_base_layer_device_and_dtype", _device_and_dtype),
    (ParamWrapper, "get_param", _get_param),
    (ParamWrapper, "_activate_lora", _activate_lora),
    (ParamWrapper, "merge", _write_weight),
    (ParamWrapper, "unmerge", _write_weight),
)


@functools.cache
def install() -> None:
    for owner, name, _ in _HOOKS:
        if not hasattr(owner, name):
            raise ImportError(f"this PEFT has no {owner.__name__}.{name}, which ragtile extends")
    for hook in _HOOKS:
        _wrap(*hook)
