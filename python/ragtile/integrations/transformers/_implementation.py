"""ragtile as an experts implementation of transformers, for weights that transformers holds."""

import warnings
from typing import Any

import torch
from torch import Tensor

import ragtile
from ragtile._weight_cache import WeightCache, cached_or_plain, set_cache
from ragtile.integrations.transformers._gating import gating_of, refusal
from ragtile.integrations.transformers._unfused import unfused_moe


def register() -> None:
    """Makes `experts_implementation="ragtile"` available, for plain and for FP8 experts."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("ragtile", _forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("ragtile", _forward)


def cache_weights(model: torch.nn.Module, enabled: bool = True, *, backward: bool = True) -> None:
    """Quantizes all plain experts for every call until they change. Call again after each step.

    `enabled=False` drops the copies, and `backward=False` keeps only those for the forward pass.
    """
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "_apply_gate")]
    if enabled and not layers:
        _report_no_experts(model)
    for experts in layers:
        if not _is_fp8(experts):
            _check_served(experts)
            for name in _stacks_of(experts):
                transposed = bool(experts.is_transposed)
                set_cache(experts, name, enabled, transposed=transposed, backward=backward)


def _report_no_experts(model: torch.nn.Module) -> None:
    problem = (
        f"found no experts in {type(model).__name__} that use transformers' experts interface, "
        "so there is nothing to cache; from_pretrained also runs Llama 4's experts"
    )
    if getattr(getattr(model, "config", None), "_experts_implementation", None) == "ragtile":
        raise ValueError(f"experts_implementation is 'ragtile', but ragtile {problem}")
    warnings.warn(f"ragtile {problem}", stacklevel=3)


def _is_fp8(experts: Any) -> bool:
    return hasattr(experts, "down_proj_scale_inv")


def _stacks_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _check_served(experts: Any) -> None:
    kind = type(experts)
    if getattr(experts, "has_post_expert_norm", False):
        raise refusal(kind, "it has a norm after each expert (has_post_expert_norm=True)")
    if "_apply_gate" in experts.__dict__:
        raise refusal(kind, "its _apply_gate is not that of its class")
    if not _is_fp8(experts):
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


def _weights_of(experts: Any, name: str) -> ragtile.Quantized | Tensor | WeightCache:
    if not _is_fp8(experts):
        return cached_or_plain(experts, name, transposed=experts.is_transposed)
    scales = getattr(experts, f"{name}_scale_inv").detach().float()
    return ragtile.Quantized(getattr(experts, name).detach(), scales, "fp8_128x128")


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    _check_served(self)
    first, down = (_weights_of(self, name) for name in _stacks_of(self))
    first_bias, down_bias = (
        getattr(self, name + "_bias") if self.has_bias else None for name in _stacks_of(self)
    )
    routing = top_k_index, top_k_weights
    if not self.has_gate:
        return unfused_moe(
            hidden_states, [first], down, *routing, self.act_fn, first_bias, down_bias
        )
    return ragtile.moe(
        hidden_states,
        first,
        down,
        *routing,
        gate_up_bias=first_bias,
        down_bias=down_bias,
        **gating_of(self, type(self)),
    ).to(hidden_states.dtype)
