"""Takes chosen layers of experts off ragtile."""

import copy
from typing import Any

import torch

import ragtile
from ragtile._checkpoints.patterns import matches
from ragtile._tensor.checks import FLOATS

_STACKS = ("gate_up_proj", "up_proj", "down_proj")


def keep_in_bf16(model: torch.nn.Module, *patterns: str) -> None:
    """Runs these layers' experts unquantized, in transformers' own `grouped_mm` implementation.

    A pattern covers whole parts of a module's name, so `layers.1` does not match `layers.10`.
    """
    # It imports transformers, which this package does not do before it is used.
    from ragtile.integrations.transformers._modules import QuantizedExperts

    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"the patterns are {patterns}; call it as keep_in_bf16(model, 'layers.0')")
    layers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "_apply_gate") or isinstance(module, QuantizedExperts)
    }
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in layers):
            example = f", whose first are {next(iter(layers))}" if layers else ""
            raise ValueError(f"{pattern!r} matches none of the model's experts{example}")
    chosen = {name: experts for name, experts in layers.items() if matches(name, patterns)}
    for name, experts in chosen.items():
        if getattr(getattr(experts, "down_proj", None), "dtype", None) not in FLOATS:
            raise ValueError(f"{name} is stored quantized, so it has no BF16 weights to keep")
    for experts in chosen.values():
        ragtile.nn.cache_weights(experts, *_STACKS, enabled=False)
        # All layers share one config, which is where they look up their implementation.
        experts.config = copy.deepcopy(experts.config)
        experts.config._experts_implementation = "grouped_mm"
        experts._is_kept_in_bf16 = True


def is_kept_in_bf16(experts: torch.nn.Module) -> bool:
    return hasattr(experts, "_is_kept_in_bf16")
