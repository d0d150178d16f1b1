"""What the conventions share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ragtile._checkpoints.files import Json
from ragtile._quantized import Quantized

Tensors = dict[str, Tensor]
# For each quantized weight, a function that takes its parts out of the checkpoint's tensors.
Readers = Mapping[str, Callable[[Tensors, str], Quantized]]


class Layers(NamedTuple):
    quantized: Sequence[str]
    kept: Sequence[str]
    quantized_embeddings: Sequence[str]


class Writer(Protocol):
    """A module that writes a convention."""

    NAME: str
    HAS_STACKS: bool

    def layout(self, format: str) -> dict[str, str]:
        """The layout options of `quantize`."""

    def obstacle(self, name: str, shape: Sequence[int], format: str) -> str | None:
        """Why the convention cannot hold this weight, if it cannot."""

    def pack(self, name: str, weight: Quantized) -> Tensors:
        """The tensors that replace `name`."""

    def marker(self, format: str, layers: Layers) -> Json | None:
        """The model's `quantization_config`, if the convention has one."""


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def stems(names: Collection[str], suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
