"""What the readers share."""

from collections.abc import Callable, Collection, Mapping

from torch import Tensor

from ragtile._quantized import Quantized

# Gives the stored tensor of a name, which may be on the meta device, or raises KeyError.
Take = Callable[[str], Tensor]
# For each quantized weight, a function that takes its parts.
Readers = Mapping[str, Callable[[Take, str], Quantized]]


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def stems(names: Collection[str], suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
