"""What the writers share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ragtile._checkpoints.files.layout import Json
from ragtile._tensor.formats import FORMATS, FP8_1X128
from ragtile._tensor.quantized import Quantized, is_per_tensor

Tensors = dict[str, Tensor]
Shapes = Mapping[str, Sequence[int]]
# A format of the converter alone. `Quantized` holds it as fp8_128x128 whose scales are all equal.
FP8_PER_TENSOR = "fp8"
# The cases of fp8_1x128 that a marker tells apart, under compressed-tensors' names.
PER_CHANNEL, PER_TENSOR = "channel", "tensor"
WITH_ZERO_POINTS = " with zero points"
UNQUANTIZED = "unquantized"


def is_four_bit(scheme: str) -> bool:
    format = scheme.removesuffix(WITH_ZERO_POINTS)
    return format in FORMATS and FORMATS[format].per_byte > 1


def is_integer(scheme: str) -> bool:
    return scheme.startswith("int4")


def scheme_of(weight: Quantized) -> str:
    """Its format, unless it has zero points, or its scales are too few for that."""
    if weight.zero_points is not None:
        return weight.format + WITH_ZERO_POINTS
    if weight.format != FP8_1X128:
        return weight.format
    has_groups = weight.scales.shape[-1] > 1 or weight.shape[-1] == FORMATS[FP8_1X128].block_columns
    return PER_TENSOR if is_per_tensor(weight) else FP8_1X128 if has_groups else PER_CHANNEL


class Layers(NamedTuple):
    """Modules, under their stored names and under the model's own."""

    quantized: Mapping[str, str]  # with each one's `scheme_of`
    kept: Sequence[str]
    quantized_embeddings: Sequence[str]
    converted_scheme: str | None  # that of the layers which transformers joins or splits


class Writer(Protocol):
    """A module that writes a convention."""

    NAME: str

    def obstacles(self, shapes: Shapes, format: str) -> dict[str, str]:
        """Given all of a model's tensors, why some must be kept. Only matrices need an entry."""

    def pack(self, name: str, weight: Quantized) -> Tensors:
        """The tensors that replace `name`."""

    def marker(self, layers: Layers) -> Json | None:
        """The model's `quantization_config`, if the convention has one."""
