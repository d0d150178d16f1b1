"""An operator's schema, read from its function's annotations.

The dispatcher takes only a flat list, so a `NamedTuple` among the arguments is spread out for it.
"""

import itertools
import string
import typing
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TYPE_NAMES = {
    Tensor: "Tensor",
    list[Tensor]: "Tensor[]",
    torch.dtype: "ScalarType",
    int: "int",
    float: "float",
    bool: "bool",
}


class Parameter(NamedTuple):
    name: str
    kind: Any
    is_optional: bool
    fields: "tuple[Parameter, ...]"  # of a NamedTuple


def parameters_of(annotated: Callable[..., Any]) -> tuple[Parameter, ...]:
    found = []
    for name, hint in typing.get_type_hints(annotated).items():
        if name != "return":
            is_optional = type(None) in typing.get_args(hint)
            kind = typing.get_args(hint)[0] if is_optional else hint
            fields = parameters_of(kind) if hasattr(kind, "_fields") else ()
            found.append(Parameter(name, kind, is_optional, fields))
    return tuple(found)


def _leaves(parameter: Parameter) -> Iterator[Parameter]:
    if not parameter.fields:
        yield parameter
    for leaf in itertools.chain.from_iterable(map(_leaves, parameter.fields)):
        is_optional = leaf.is_optional or parameter.is_optional
        yield leaf._replace(name=f"{parameter.name}_{leaf.name}", is_optional=is_optional)


def schema_of(function: Callable[..., Any], writes: Collection[str]) -> str:
    """The function changes the tensors in the arguments that `writes` names."""
    aliases, declarations = iter(string.ascii_lowercase), []
    for parameter in parameters_of(function):
        for name, kind, is_optional, _ in _leaves(parameter):
            alias = f"({next(aliases)}!)" if parameter.name in writes and kind is Tensor else ""
            declarations.append(f"{_TYPE_NAMES[kind]}{alias}{'?' * is_optional} {name}")
    result = typing.get_type_hints(function)["return"]
    count = 1 if result is Tensor else len(typing.get_args(result))
    return f"({', '.join(declarations)}) -> ({', '.join(['Tensor'] * count)})"


def spread(parameters: Iterable[Parameter], values: Iterable[Any]) -> list[Any]:
    flat = []
    for parameter, value in zip(parameters, values, strict=True):
        if parameter.fields:
            flat += spread(parameter.fields, value or [None] * len(parameter.fields))
        else:
            flat.append(value)
    return flat


def _is_absent(first_field: Any) -> bool:
    return _is_absent(first_field[0]) if isinstance(first_field, tuple) else first_field is None


def gathered(parameters: Iterable[Parameter], flat: Iterator[Any]) -> list[Any]:
    """Undoes `spread`."""
    values = []
    for _, kind, is_optional, fields in parameters:
        if not fields:
            values.append(next(flat))
            continue
        parts = gathered(fields, flat)
        values.append(None if is_optional and _is_absent(parts[0]) else kind._make(parts))
    return values
