"""What an expert computes between its two GEMMs."""

import math
from typing import NamedTuple

from ragtile._tensor.checks import check_choice, check_flag

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu2")


class Gating(NamedTuple):
    """The fields of ragtile_gating, and whether there are up rows."""

    activation: int
    clamp: float
    up_offset: float
    interleaved: bool
    gated: bool = True  # Modules that release 0.1 pickled do not say.


def checked_gating(
    activation: str, clamp: float | None, up_offset: float, interleaved: bool, gated: bool = True
) -> Gating:
    check_choice("activation", activation, ACTIVATIONS)
    # A smaller clamp would become a float32 zero, which C++ reads as no clamp.
    if clamp is not None and not (isinstance(clamp, (int, float)) and clamp >= 2.0**-126):
        raise ValueError(f"clamp is {clamp!r}; it must be a positive number or None")
    if not (isinstance(up_offset, (int, float)) and -math.inf < up_offset < math.inf):
        raise ValueError(f"up_offset is {up_offset!r}; it must be a finite number")
    check_flag("interleaved", interleaved)
    if gated is not True:
        check_flag("gated", gated)
        if clamp is not None or up_offset or interleaved:
            raise ValueError("gated is False, so there can be no clamp, up_offset or interleaved")
    return Gating(
        ACTIVATIONS.index(activation), float(clamp or 0), float(up_offset), interleaved, gated
    )
