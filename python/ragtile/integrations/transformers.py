"""ragtile as an experts implementation of transformers."""

import functools
import inspect
import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import ragtile
from ragtile._moe.gating import ACTIVATIONS, checked_gating
from ragtile._ops.rows import apply_gating
from ragtile._weight_cache import WeightCache, cached_or_plain, set_cache

__all__ = ["cache_weights", "register"]

_WEIGHTS = ("gate_up_proj", "down_proj")

# activation, clamp, up_offset, interleaved
_Gating = tuple[str, float | None, float, bool]
_Settings = tuple[tuple[str, Any], ...]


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
    for module in model.modules():
        if hasattr(module, "_apply_gate") and not _is_fp8(module):
            _check_served(module)
            for name in _WEIGHTS:
                transposed = bool(module.is_transposed)
                set_cache(module, name, enabled, transposed=transposed, backward=backward)


def _is_fp8(experts: Any) -> bool:
    return hasattr(experts, "down_proj_scale_inv")


def _refusal(kind: type, reason: str) -> ValueError:
    return ValueError(
        f"ragtile cannot run {kind.__name__}: {reason}; choose another experts_implementation"
    )


def _check_served(experts: Any) -> None:
    kind = type(experts)
    if not experts.has_gate:
        raise _refusal(kind, "it has no gate (has_gate=False)")
    if getattr(experts, "has_post_expert_norm", False):
        raise _refusal(kind, "it has a norm after each expert (has_post_expert_norm=True)")
    if "_apply_gate" in experts.__dict__:
        raise _refusal(kind, "its _apply_gate is not that of its class")
    if not _is_fp8(experts):
        return
    if experts.gate_up_proj.dtype != torch.float8_e4m3fn:
        raise _refusal(kind, f"its quantized weights are {experts.gate_up_proj.dtype}, not FP8")
    if tuple(experts.block_size or ()) != (128, 128):
        raise _refusal(kind, f"its block_size is {experts.block_size}, not (128, 128)")
    if experts.down_proj.shape[-1] % 128:
        # Checkpoints differ on whether blocks restart at the up rows, and shapes cannot tell.
        raise _refusal(kind, "its FP8 blocks do not divide its intermediate size")
    if experts.activation_scheme != "dynamic":
        raise _refusal(kind, f"its activation_scheme is {experts.activation_scheme!r}")


@functools.cache
def _find_gating(kind: Any, act: Any, form: str | None, settings: _Settings) -> _Gating:
    """`_apply_gate` can be any code, so this compares it with each of our gatings on samples."""
    act_name = getattr(act, "__name__", act)
    refusal = _refusal(kind, f"its _apply_gate with {act_name} is none that moe offers")
    magnitudes = torch.logspace(-2, 4, 40, dtype=torch.float32, device="cpu")
    values = torch.cat([-magnitudes, magnitudes])
    pairs = torch.cartesian_prod(values, values)
    # Two gate columns and two up columns tell the interleaved layout from the other.
    probe = torch.cat([pairs, pairs.flip(0)], 1)
    named = dict(settings)
    try:
        if isinstance(act, type):
            act = act() if form is None else act(approximate=form)
        wanted = kind._apply_gate(SimpleNamespace(**named | {"act_fn": act}), probe)
    except (AttributeError, TypeError) as error:  # It needs state that our gatings lack.
        raise refusal from error
    # PyTorch's own GELUs lose about this much to cancellation, and up multiplies that error.
    slack = 1e-5 * (wanted.abs() + probe.abs().amax(1, keepdim=True))
    clamps: list[float | None] = [
        None,
        *filter(None, (named.get("limit"), named.get("swiglu_limit"))),
    ]
    for options in itertools.product(ACTIVATIONS, clamps, (0.0, 1.0), (False, True)):
        if ((apply_gating(probe, *checked_gating(*options)) - wanted).abs() <= slack).all():
            return options
    raise refusal


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gating_for(kind: type, act: Any, form: str | None, settings: _Settings) -> _Gating:
    return _find_gating(kind, act, form, settings)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_in_gate(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.unwrap(kind._apply_gate).__code__.co_names)


def _gating_of(experts: Any) -> _Gating:
    """Reduces the experts to constants, so that torch.compile need not trace the search."""
    act = getattr(experts, "act_fn", None)
    named = [(name, getattr(experts, name, None)) for name in _names_in_gate(type(experts))]
    settings = tuple(item for item in named if item[1] is None or isinstance(item[1], int | float))
    act_kind = type(act) if isinstance(act, torch.nn.Module) else act
    gating: _Gating = _gating_for(
        type(experts), act_kind, getattr(act, "approximate", None), settings
    )
    return gating


def _weights_of(experts: Any, name: str) -> ragtile.Quantized | Tensor | WeightCache:
    if not _is_fp8(experts):
        return cached_or_plain(experts, name, transposed=experts.is_transposed)
    scales = getattr(experts, f"{name}_scale_inv").detach().float()
    return ragtile.Quantized(getattr(experts, name).detach(), scales, "fp8_128x128")


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    _check_served(self)
    activation, clamp, up_offset, interleaved = _gating_of(self)
    return ragtile.moe(
        hidden_states,
        _weights_of(self, "gate_up_proj"),
        _weights_of(self, "down_proj"),
        top_k_index,
        top_k_weights,
        gate_up_bias=self.gate_up_proj_bias if self.has_bias else None,
        down_bias=self.down_proj_bias if self.has_bias else None,
        activation=activation,
        clamp=clamp,
        up_offset=up_offset,
        interleaved=interleaved,
    ).to(hidden_states.dtype)
