"""Which layers are ragtile's, how they look to PEFT, and what LoRA cannot do to them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ragtile.integrations._layers.experts import is_fp8, is_on_ragtile, stack_names
from ragtile.integrations._layers.quantized import QuantizedExperts
from ragtile.nn import QuantizedLinear

# The other initializations read or rewrite the weight.
_INITIALIZATIONS = (True, False, "gaussian", "orthogonal", "eva")
_READ_THE_WEIGHT = ("use_dora", "kasa_config")


def is_quantized(layer: nn.Module) -> bool:
    is_ours = isinstance(layer, QuantizedLinear | QuantizedExperts)
    return is_ours or (is_on_ragtile(layer) and is_fp8(layer))


def is_stack(layer: nn.Module, name: str) -> bool:
    has_stacks = isinstance(layer, QuantizedExperts) or is_on_ragtile(layer)
    return has_stacks and name in stack_names(layer)


def is_transposed(experts: Any) -> bool:
    """Whether PEFT sees the stacks as `[E, K, N]`."""
    is_replaced = isinstance(experts, QuantizedExperts)
    return bool(experts.was_transposed if is_replaced else experts.is_transposed)


def stand_in(layer: Any, name: str) -> nn.Parameter:
    """The shape, type and device that a quantized weight would have if it were plain. No values."""
    if isinstance(layer, QuantizedExperts):
        shape = layer.plain_shapes[name]
    else:
        shape = getattr(layer, name).shape
    dtype = getattr(getattr(layer, "config", None), "dtype", None) or torch.float32
    is_cached = isinstance(layer, QuantizedExperts) and layer.is_cached
    device = layer.down_proj.device if is_cached else next(layer.parameters()).device
    nothing: Tensor = torch.full((), torch.nan, dtype=dtype, device=device)
    return nn.Parameter(nothing.expand(shape), requires_grad=False)


@functools.cache
def _also_linear(kind: type) -> type:
    return type(kind.__name__, (kind, nn.Linear), {})


def _disguise(layer: Any) -> None:
    own = layer._parameters
    names = list(layer.plain_shapes) if isinstance(layer, QuantizedExperts) else ["weight"]
    # PEFT nests its wrappers in the parameters' order, and so names the adapter's tensors by it.
    plain = {name: own[name] if name in own else stand_in(layer, name) for name in names}
    kind: type = type(layer)
    layer._undisguised = kind, list(own)
    layer._parameters = plain | own
    if isinstance(layer, QuantizedLinear):
        layer.__class__ = _also_linear(kind)


def _reveal(layer: Any) -> None:
    layer.__class__, names = vars(layer).pop("_undisguised")
    layer._parameters = {name: layer._parameters[name] for name in names}


@contextlib.contextmanager
def looking_plain(model: nn.Module) -> Iterator[None]:
    """PEFT finds layers by `nn.Linear` and stacks by their names among the parameters.

    So it makes the same adapters here as on the unquantized model.
    """
    try:
        for layer in model.modules():
            if isinstance(layer, QuantizedLinear | QuantizedExperts):
                _disguise(layer)
        yield
    finally:
        for layer in model.modules():  # PEFT may have replicated some.
            if "_undisguised" in vars(layer):
                _reveal(layer)


def check_target(config: Any, key: str, layer: nn.Module, parameter: str | None) -> None:
    if not is_quantized(layer):
        return
    if isinstance(layer, QuantizedExperts) and layer.is_cached:
        raise ValueError(
            f"{key} is in an expert cache, which cannot take adapters; "
            "adapt other layers, or load the model without expert_cache"
        )
    if next(layer.parameters()).is_meta:
        raise ValueError(
            f"{key} is offloaded, so PEFT would put its adapter on the meta device; "
            "give it a device in device_map, or leave it out of the adapter"
        )
    if parameter == "weight" and isinstance(layer, QuantizedLinear):
        raise ValueError(
            f"{key} is quantized, so target_parameters cannot adapt it; "
            "name its layer in target_modules"
        )
    if parameter is None and not isinstance(layer, QuantizedLinear):
        raise ValueError(
            f"{key} is a layer of experts, so target_modules cannot adapt it; "
            "name its stacks, such as experts.down_proj, in target_parameters"
        )
    options = [name for name in _READ_THE_WEIGHT if getattr(config, name, None)]
    if config.init_lora_weights not in _INITIALIZATIONS:
        options.append(f"init_lora_weights={config.init_lora_weights!r}")
    if options:
        raise ValueError(
            f"{options[0]} needs the plain weight of {key}, which is quantized; "
            "use plain LoRA, or leave this layer unquantized"
        )


def check_modules_to_save(config: Any, model: nn.Module) -> None:
    for name, module in model.named_modules():
        is_saved = name.endswith(tuple(config.modules_to_save or ()))
        if is_saved and any(map(is_quantized, module.modules())):
            raise ValueError(
                f"modules_to_save would train all of {name}, but it has quantized weights; "
                "give it an adapter, or leave it unquantized"
            )


def check_mergeable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer) and is_quantized(module.get_base_layer()):
            raise ValueError(
                f"{name} is quantized, and rounding would lose an adapter that was merged into it; "
                "keep the adapter apart, or call the model's dequantize() first"
            )
