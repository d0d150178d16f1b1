"""Registers functions as PyTorch operators."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ragtile._tensor.checks import in_forward_mode

# An operator defined this way costs a fraction of the host time of torch.library.custom_op.
_LIBRARY = torch.library.Library("ragtile", "DEF")

_SCALARS = frozenset({type(None), bool, int, float, torch.dtype})
_PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})


def can_skip_dispatcher(arguments: Iterable[Any]) -> bool:
    """Whether PyTorch's dispatcher would only pass these on, at a cost of several microseconds."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or in_forward_mode()
    ):
        return False
    wants_gradients = torch.is_grad_enabled()
    for item in arguments:
        kind = type(item)
        if kind in _SCALARS:
            continue
        if kind not in _PLAIN_TENSORS or (wants_gradients and item.requires_grad):
            return False
        # The memory of these does not hold their values.
        if item.is_meta or item.is_neg() or item._is_zerotensor():
            return False
    return True


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Registers `ragtile::name`, and returns a function that calls it.

    `fake` returns what `run` does, without its values. Only positional arguments may be tensors.
    """

    def checked_fake(*arguments: Any, **options: Any) -> Any:
        # A single meta tensor sends the call here, and real inputs would get an unwritten result.
        devices = {str(item.device) for item in arguments if isinstance(item, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(f"the tensors are on {sorted(devices)}; all must be on one device")
        return fake(*arguments, **options)

    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ragtile::{name}", checked_fake, lib=_LIBRARY)
    operator = getattr(torch.ops.ragtile, name).default

    def call(*arguments: Any, **options: Any) -> Any:
        if can_skip_dispatcher(arguments):
            return run(*arguments, **options)
        result = operator(*arguments, **options)
        if torch.compiler.is_exporting():
            return tree_map_only(torch.Tensor, lambda each: exported(each, *arguments), result)
        return result

    return call


def define_filling(
    name: str, schema: str, empty: Callable[..., Any], fill: Callable[..., None]
) -> Callable[..., Any]:
    """For an operator that is `fill(empty(*arguments), *arguments)`."""

    def run(*arguments: Any) -> Any:
        out = empty(*arguments)
        fill(out, *arguments)
        return out

    return define(name, schema, run, empty)


def _empty_as(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _refuse_backward(*_: Any) -> None:
    raise RuntimeError(
        "a program from torch.export has no gradient through ragtile's functions; "
        "train the module itself, or compile it with torch.compile"
    )


define(
    "without_gradient",
    "(Tensor result, Tensor[] inputs) -> Tensor",
    lambda result, _: _empty_as(result).copy_(result),
    lambda result, _: _empty_as(result),
)
torch.library.register_autograd("ragtile::without_gradient", _refuse_backward, lib=_LIBRARY)


def exported(result: torch.Tensor, *inputs: object) -> torch.Tensor:
    """An exported program keeps no autograd node of ours, so its backward pass must raise."""
    if not (torch.compiler.is_exporting() and result.is_floating_point()):
        return result
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    tied: torch.Tensor = torch.ops.ragtile.without_gradient(result, tensors)
    return tied
