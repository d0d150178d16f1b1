"""An engine's routing rule, in the words of `ragtile.route`."""

from typing import Any

from ragtile.integrations._engines import CannotServeError

_MOST_EXPERTS = 1024
_MOST_CHOSEN = 32
_MOST_GROUPS = 32


def routing_options(
    experts: int,
    top_k: int,
    scoring: str,
    renormalize: bool,
    *,
    has_choice_bias: bool,
    groups: int | None,
    top_groups: int | None,
    scale: float,
) -> dict[str, Any]:
    if scoring not in ("softmax", "sigmoid"):
        raise CannotServeError(f"its router scores by {scoring}")
    if experts > _MOST_EXPERTS or top_k > _MOST_CHOSEN:
        raise CannotServeError(f"its router chooses {top_k} of {experts} experts")
    options = {"top_k": top_k, "scoring": scoring, "renormalize": renormalize, "scale": scale}
    if groups is None or groups == top_groups:
        return options
    # Without a bias, the engines rank a group by its best expert, and not by its two best.
    if not has_choice_bias or experts % groups or groups > min(experts // 2, _MOST_GROUPS):
        raise CannotServeError("its router ranks groups of experts in another way")
    return options | {"groups": groups, "top_groups": top_groups}
