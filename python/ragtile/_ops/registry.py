"""Registers functions as PyTorch operators."""

from collections.abc import Callable
from typing import Any

import torch

# A fraction of the cost per call of torch.library.custom_op.
_LIBRARY = torch.library.Library("ragtile", "DEF")


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Registers `ragtile::name`. `fake` returns what `run` does, without its values."""

    def checked_fake(*arguments: Any, **options: Any) -> Any:
        # One meta tensor sends the call here, and real inputs would get an unwritten result.
        devices = {str(item.device) for item in arguments if isinstance(item, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(f"the tensors are on {sorted(devices)}; all must be on one device")
        return fake(*arguments, **options)

    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ragtile::{name}", checked_fake, lib=_LIBRARY)
    operator: Callable[..., Any] = getattr(torch.ops.ragtile, name).default
    return operator


def define_filling(
    name: str, schema: str, empty: Callable[..., Any], fill: Callable[..., None]
) -> Callable[..., Any]:
    """For an operator that is `fill(empty(*arguments), *arguments)`."""

    def run(*arguments: Any) -> Any:
        out = empty(*arguments)
        fill(out, *arguments)
        return out

    return define(name, schema, run, empty)
