"""Finds the options of `moe` that compute what a layer of experts does between its GEMMs."""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# activation, clamp, up_offset, interleaved
_Gating = tuple[str, float | None, float, bool]
_Settings = tuple[tuple[str, Any], ...]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda gate: gate * torch.sigmoid(1.702 * gate),
    "relu2": lambda gate: gate.relu().square(),
}


def _as_moe_gates(
    both: Tensor, activation: str, clamp: float | None, up_offset: float, interleaved: bool
) -> Tensor:
    gate, up = (both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)
    if clamp is not None:
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
    return _ACTIVATIONS[activation](gate) * (up + up_offset)


def refusal(kind: type, reason: str) -> ValueError:
    return ValueError(
        f"ragtile cannot run {kind.__name__}: {reason}; choose another experts_implementation"
    )


@functools.cache
def _find_gating(kind: Any, act: Any, form: str | None, settings: _Settings) -> _Gating:
    """`_apply_gate` can be any code, so this compares it with each of our gatings on samples."""
    act_name = getattr(act, "__name__", act)
    no_match = refusal(kind, f"its _apply_gate with {act_name} is none that moe offers")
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
        raise no_match from error
    # PyTorch's own GELUs lose about this much to cancellation, and up multiplies that error.
    slack = 1e-5 * (wanted.abs() + probe.abs().amax(1, keepdim=True))
    clamps: list[float | None] = [
        None,
        *filter(None, (named.get("limit"), named.get("swiglu_limit"))),
    ]
    for options in itertools.product(_ACTIVATIONS, clamps, (0.0, 1.0), (False, True)):
        if ((_as_moe_gates(probe, *options) - wanted).abs() <= slack).all():
            return options
    raise no_match


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gating_for(kind: type, act: Any, form: str | None, settings: _Settings) -> _Gating:
    return _find_gating(kind, act, form, settings)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_in_gate(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.unwrap(kind._apply_gate).__code__.co_names)


def gating_of(experts: Any, kind: type) -> dict[str, Any]:
    """Reduces the experts to constants, so that torch.compile need not trace the search."""
    act = getattr(experts, "act_fn", None)
    named = [(name, getattr(experts, name, None)) for name in _names_in_gate(kind)]
    settings = tuple(item for item in named if item[1] is None or isinstance(item[1], int | float))
    act_kind = type(act) if isinstance(act, torch.nn.Module) else act
    gating = _gating_for(kind, act_kind, getattr(act, "approximate", None), settings)
    return dict(zip(("activation", "clamp", "up_offset", "interleaved"), gating, strict=True))
