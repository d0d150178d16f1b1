"""Finds the options of `moe` that compute what a layer of experts does between its GEMMs."""

import functools
import itertools
from collections.abc import Callable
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


class _UnknownError(Exception):
    """Its message is the name of an attribute."""


class _StandIn:
    """Experts of which only some attributes are known. Those that they lack are `...`."""

    def __init__(self, known: dict[str, Any]) -> None:
        self._known = known

    def __getattr__(self, name: str) -> Any:
        if name not in self._known:
            raise _UnknownError(name)
        if self._known[name] is ...:
            raise AttributeError(name)
        return self._known[name]


@functools.cache
def _find_gating(kind: Any, act: Any, form: str | None, settings: _Settings) -> _Gating | str:
    """`_apply_gate` can be any code, so this compares it with each of our gatings on samples.

    If it reads an attribute that is not among the settings, the result is that name.
    """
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
        wanted = kind._apply_gate(_StandIn(named | {"act_fn": act}), probe)
    except _UnknownError as error:
        return str(error)
    except (AttributeError, TypeError) as error:  # It needs state that our gatings lack.
        raise no_match from error
    # PyTorch's own GELUs lose about this much to cancellation, and up multiplies that error.
    slack = 1e-5 * (wanted.abs() + probe.abs().amax(1, keepdim=True))
    limits = map(named.get, ("limit", "swiglu_limit"))
    clamps: list[float | None] = [None, *(each for each in limits if each and each is not ...)]
    for options in itertools.product(_ACTIVATIONS, clamps, (0.0, 1.0), (False, True)):
        if ((_as_moe_gates(probe, *options) - wanted).abs() <= slack).all():
            return options
    raise no_match


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gating_for(kind: type, act: Any, form: str | None, settings: _Settings) -> _Gating | str:
    return _find_gating(kind, act, form, settings)


def gating_of(experts: Any, kind: type) -> dict[str, Any]:
    """Reduces the experts to constants, so that torch.compile need not trace the search."""
    act = getattr(experts, "act_fn", None)
    act_kind = type(act) if isinstance(act, torch.nn.Module) else act
    form = getattr(act, "approximate", None)
    settings: _Settings = ()
    while isinstance(gating := _gating_for(kind, act_kind, form, settings), str):
        value = getattr(experts, gating, ...)
        if not (value is None or value is ... or isinstance(value, int | float)):
            raise refusal(kind, f"its _apply_gate needs {gating}, which is not a number")
        settings = (*settings, (gating, value))
    return dict(zip(("activation", "clamp", "up_offset", "interleaved"), gating, strict=True))
