"""ragtile as an experts implementation of transformers, for weights that transformers holds."""

import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import type_before_parametrizations

import ragtile
from ragtile._tensor.checks import check_flag
from ragtile._tensor.holder import QuantizedModule
from ragtile.integrations import peft
from ragtile.integrations.transformers._gating import gating_of, refusal
from ragtile.integrations.transformers._low_rank import adapters_of
from ragtile.integrations.transformers._precision import is_kept_in_bf16
from ragtile.integrations.transformers._unfused import Projection, unfused_moe


def register() -> None:
    """Makes `experts_implementation="ragtile"` available, for plain and for FP8 experts."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    from ragtile.integrations.transformers import _methods

    _methods.install()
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


def cache_weights(model: torch.nn.Module, enabled: bool = True, *, backward: bool = True) -> None:
    """From now on, plain experts are quantized once for each optimizer step, also under FSDP2.

    `enabled=False` drops the copies, and `backward=False` keeps only those for the forward pass.
    """
    check_flag("enabled", enabled)
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "_apply_gate")]
    if enabled and not layers:
        _report_no_experts(model)
    for experts in layers:
        if is_fp8(experts) or is_kept_in_bf16(experts):
            continue
        _check_served(experts)
        if enabled and getattr(getattr(experts, "_hf_hook", None), "offload", False):
            raise TypeError("experts are offloaded, and a cache would keep them all in memory")
        options = {"transposed": bool(experts.is_transposed), "backward": backward}
        ragtile.nn.cache_weights(experts, *stacks_of(experts), enabled=enabled, **options)


def cache_lora_base(experts: Any) -> None:
    """As `cache_weights`, unless the user has chosen or the weights do not stay in memory."""
    # DeepSpeed gathers a sharded weight into the same parameter.
    if is_fp8(experts) or experts.down_proj.is_meta or hasattr(experts.down_proj, "ds_id"):
        return
    for name in stacks_of(experts):
        if not hasattr(experts, f"_{name}_cache"):
            ragtile.nn.cache_weights(experts, name, transposed=bool(experts.is_transposed))


def _report_no_experts(model: torch.nn.Module) -> None:
    problem = (
        f"found no experts in {type(model).__name__} that use transformers' experts interface, "
        "so there is nothing to cache; from_pretrained also runs Llama 4's experts"
    )
    if _chooses_ragtile(model):
        raise ValueError(f"experts_implementation is 'ragtile', but ragtile {problem}")
    warnings.warn(f"ragtile {problem}", stacklevel=3)


def _chooses_ragtile(module: Any) -> bool:
    return getattr(getattr(module, "config", None), "_experts_implementation", None) == "ragtile"


def is_on_ragtile(layer: Any) -> bool:
    return hasattr(layer, "_apply_gate") and _chooses_ragtile(layer)


def uses_ragtile(model: torch.nn.Module) -> bool:
    return any(isinstance(m, QuantizedModule) or _chooses_ragtile(m) for m in model.modules())


def is_fp8(experts: Any) -> bool:
    return hasattr(experts, "down_proj_scale_inv")


def stacks_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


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
        for name in stacks_of(self)
    )
    routing = top_k_index, top_k_weights
    if first.adapters or down.adapters or not self.has_gate:
        activate = self._apply_gate if self.has_gate else self.act_fn
        return unfused_moe(hidden_states, *routing, first, down, activate)
    return ragtile.moe(
        hidden_states,
        first.parts[0],
        down.parts[0],
        *routing,
        gate_up_bias=first.bias,
        down_bias=down.bias,
        # A parametrization gives the module a new class each time that it is attached.
        **gating_of(self, type_before_parametrizations(self)),
    ).to(hidden_states.dtype)
