"""What LoRA cannot do to a quantized weight."""

from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

from ragtile.integrations.peft._layers import is_quantized
from ragtile.nn import QuantizedLinear

# The other initializations read or rewrite the weight.
_INITIALIZATIONS = (True, False, "gaussian", "orthogonal", "eva")
_READ_THE_WEIGHT = ("use_dora", "kasa_config")


def check_target(config: Any, key: str, layer: nn.Module, parameter: str | None) -> None:
    if not is_quantized(layer):
        return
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
