"""What the writers share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ragtile._checkpoints.files import Json
from ragtile._quantized import Quantized

Tensors = dict[str, Tensor]
Shapes = Mapping[str, Sequence[int]]
# A format of the converter alone. `Quantized` holds it as fp8_128x128 whose scales are all equal.
FP8_PER_TENSOR = "fp8"


class Layers(NamedTuple):
    """Modules, under their stored names and under the model's own."""

    quantized: Mapping[str, str]  # with each one's format
    kept: Sequence[str]
    quantized_embeddings: Sequence[str]


class Writer(Protocol):
    """A module that writes a convention."""

    NAME: str

    def layout(self, format: str) -> dict[str, str]:
        """The layout options of `quantize`."""

    def obstacles(self, shapes: Shapes, format: str) -> dict[str, str]:
        """Given all of a model's tensors, why some must be kept. Only matrices need an entry."""

    def pack(self, name: str, weight: Quantized) -> Tensors:
        """The tensors that replace `name`."""

    def marker(self, layers: Layers) -> Json | None:
        """The model's `quantization_config`, if the convention has one."""
