"""Registers functions as PyTorch operators."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import register_flop_formula

from ragtile import _native
from ragtile._ops.schema import gathered, parameters_of, schema_of, spread
from ragtile._tensor.checks import in_forward_mode

# An operator defined this way costs a fraction of the host time of torch.library.custom_op.
_LIBRARY = torch.library.Library("ragtile", "DEF")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting` says yes under `torch.compile` as well."""
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def can_skip_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """Whether PyTorch's dispatcher would only pass these on, at a cost of several microseconds."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or in_forward_mode()
    ) and _native.are_plain(arguments, torch.is_grad_enabled())


def operator(
    name: str,
    fake: Callable[..., Any] = lambda **_: None,
    *,
    writes: Collection[str] = (),
    multiply_adds: Callable[..., int] | None = None,
) -> Callable[[_Function], _Function]:
    """Registers a function as `ragtile::name`. It is then called with all arguments, in order.

    Args:
        fake: returns what the function does, without its values. It gets the arguments by name.
        writes: the arguments that the function changes.
        multiply_adds: what `FlopCounterMode` counts, also from the arguments by name. Only the
            device knows how many rows belong to a group, so every row counts, and every slot.
    """

    def define(run: _Function) -> _Function:
        parameters = parameters_of(run)

        def by_name(flat: Iterable[Any]) -> dict[str, Any]:
            values = gathered(parameters, iter(flat))
            return {each.name: value for each, value in zip(parameters, values, strict=True)}

        def checked_fake(*flat: Any) -> Any:
            # One meta tensor sends the call here, and real inputs would get an unwritten result.
            devices = {str(item.device) for item in flat if isinstance(item, Tensor)}
            if len(devices) > 1:
                raise ValueError(f"the tensors are on {sorted(devices)}; all must be on one device")
            return fake(**by_name(flat))

        def run_flat(*flat: Any) -> Any:
            return run(*gathered(parameters, iter(flat)))

        _LIBRARY.define(name + schema_of(run, writes), tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, run_flat, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ragtile::{name}", checked_fake, lib=_LIBRARY)
        registered = getattr(torch.ops.ragtile, name)
        if multiply_adds is not None:
            register_flop_formula(registered, get_raw=True)(
                lambda *flat, **_: 2 * multiply_adds(**by_name(flat))
            )
        dispatch = registered.default

        def call(*arguments: Any) -> Any:
            if can_skip_dispatcher(arguments):
                return run(*arguments)
            flat = spread(parameters, arguments)
            result = dispatch(*flat)
            if is_exporting():
                return tree_map_only(Tensor, lambda each: exported(each, *flat), result)
            return result

        return cast(_Function, call)

    return define


def _empty_as(result: Tensor, **_: object) -> Tensor:
    return result.new_empty_strided(result.shape, result.stride())


@operator("without_gradient", _empty_as)
def _without_gradient(result: Tensor, inputs: list[Tensor]) -> Tensor:
    return _empty_as(result).copy_(result)


def _refuse_backward(*_: Any) -> None:
    raise RuntimeError(
        "a program from torch.export has no gradient through ragtile's functions; "
        "train the module itself, or compile it with torch.compile"
    )


torch.library.register_autograd("ragtile::without_gradient", _refuse_backward, lib=_LIBRARY)


def exported(result: Tensor, *inputs: object) -> Tensor:
    """An exported program keeps no autograd node of ours, so its backward pass must raise."""
    if not (is_exporting() and result.is_floating_point()):
        return result
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    tied: Tensor = torch.ops.ragtile.without_gradient(result, tensors)
    return tied
