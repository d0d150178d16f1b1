"""ragtile as an experts implementation of transformers, for weights that transformers holds."""

import copy
import warnings
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import type_before_parametrizations
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import ragtile
from ragtile.checkpoints import matches
from ragtile.integrations import peft
from ragtile.integrations._layers.experts import activate, chooses_ragtile, is_fp8, stack_names
from ragtile.integrations._layers.gating import gating_of, refusal
from ragtile.integrations._layers.quantized import QuantizedExperts
from ragtile.integrations._layers.unfused import Projection, adapters_of, factors_of, unfused_moe


def register() -> None:
    """Makes `experts_implementation="ragtile"` available, for plain and for FP8 experts."""
    ALL_EXPERTS_FUNCTIONS.register("ragtile", _forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("ragtile", _forward)
    register_with_peft()


def register_with_peft() -> None:
    if find_spec("peft") is None:
        return
    try:
        peft.register()
    except ImportError as error:  # The model may never be given an adapter.
        warnings.warn(f"ragtile's layers cannot take LoRA adapters: {error}", stacklevel=3)


def _experts_in(model: torch.nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "_apply_gate") or isinstance(module, QuantizedExperts)
    }


def _is_quantized(experts: Any) -> bool:
    return isinstance(experts, QuantizedExperts) or experts.down_proj.element_size() == 1


def cache_weights(model: torch.nn.Module, enabled: bool = True, *, backward: bool = True) -> None:
    """From now on, plain experts are quantized once for each optimizer step, also under FSDP2.

    `enabled=False` drops the copies, and `backward=False` keeps only those for the forward pass.
    """
    layers = _experts_in(model).values()
    if enabled and not layers:
        _report_no_experts(model)
    for experts in layers:
        if _is_quantized(experts) or hasattr(experts, "_is_kept_in_bf16"):
            continue
        _check_served(experts)
        if enabled and getattr(getattr(experts, "_hf_hook", None), "offload", False):
            raise TypeError("experts are offloaded, and a cache would keep them all in memory")
        options = {"transposed": bool(experts.is_transposed), "backward": backward}
        ragtile.nn.cache_weights(experts, *stack_names(experts), enabled=enabled, **options)


def _report_no_experts(model: torch.nn.Module) -> None:
    problem = (
        f"found no experts in {type(model).__name__} that use transformers' experts interface, "
        "so there is nothing to cache; from_pretrained also runs Llama 4's experts"
    )
    if chooses_ragtile(model):
        raise ValueError(f"experts_implementation is 'ragtile', but ragtile {problem}")
    warnings.warn(f"ragtile {problem}", stacklevel=3)


def keep_in_bf16(model: torch.nn.Module, *patterns: str) -> None:
    """Runs these layers' experts unquantized, in transformers' own `grouped_mm` implementation.

    A pattern covers whole parts of a module's name, so `layers.1` does not match `layers.10`.
    """
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"the patterns are {patterns}; call it as keep_in_bf16(model, 'layers.0')")
    layers = _experts_in(model)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in layers):
            example = f", whose first are {next(iter(layers))}" if layers else ""
            raise ValueError(f"{pattern!r} matches none of the model's experts{example}")
    chosen = {name: experts for name, experts in layers.items() if matches(name, patterns)}
    for name, experts in chosen.items():
        if _is_quantized(experts):
            raise ValueError(f"{name} is stored quantized, so it has no BF16 weights to keep")
    for experts in chosen.values():
        ragtile.nn.cache_weights(experts, *stack_names(experts), enabled=False)
        # All layers share one config, which is where they look up their implementation.
        experts.config = copy.deepcopy(experts.config)
        experts.config._experts_implementation = "grouped_mm"
        experts._is_kept_in_bf16 = True


def _check_served(experts: Any) -> None:
    kind = type_before_parametrizations(experts)
    if getattr(experts, "has_post_expert_norm", False):
        raise refusal(kind, "it has a norm after each expert (has_post_expert_norm=True)")
    if "_apply_gate" in experts.__dict__:
        raise refusal(kind, "its _apply_gate is not that of its class")
    if not is_fp8(experts):
        return
    if experts.down_proj.dtype != torch.float8_e4m3fn:
        raise refusal(kind, f"its quantized weights are {experts.down_proj.dtype}, not FP8")
    if tuple(experts.block_size or ()) != (128, 128):
        raise refusal(kind, f"its block_size is {experts.block_size}, not (128, 128)")
    if experts.has_gate and experts.down_proj.shape[-1] % 128:
        # Checkpoints differ on whether blocks restart at the up rows, and shapes cannot tell.
        raise refusal(kind, "its FP8 blocks do not divide its intermediate size")
    if experts.activation_scheme != "dynamic":
        raise refusal(kind, f"its activation_scheme is {experts.activation_scheme!r}")


def _weights_of(experts: Any, name: str) -> ragtile.Quantized | Tensor | ragtile.WeightCache:
    if not is_fp8(experts):
        return ragtile.nn.cached(experts, name, transposed=experts.is_transposed)
    scales = getattr(experts, f"{name}_scale_inv").detach().float()
    return ragtile.Quantized(getattr(experts, name).detach(), scales, "fp8_128x128")


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    _check_served(self)
    first, down = (
        Projection(
            [_weights_of(self, name)],
            getattr(self, name + "_bias") if self.has_bias else None,
            adapters_of(self, name),
        )
        for name in stack_names(self)
    )
    routing = top_k_index, top_k_weights
    if not self.has_gate:
        return unfused_moe(hidden_states, *routing, first, down, partial(activate, self))
    return ragtile.moe(
        hidden_states,
        first.parts[0],
        down.parts[0],
        *routing,
        gate_up_bias=first.bias,
        down_bias=down.bias,
        gate_up_adapter=factors_of(first.adapters),
        down_adapter=factors_of(down.adapters),
        # A parametrization gives the module a new class each time that it is attached.
        **gating_of(self, type_before_parametrizations(self)),
    ).to(hidden_states.dtype)
