"""Where an engine's layer keeps its experts' weights, which ragtile reads in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ragtile import Quantized
from ragtile.integrations._engines import BF16, CannotServeError
from ragtile.integrations._int4 import Int4Source

_BLOCKS = {"fp8_128x128": (128, 128), "fp8_1x128": (1, 128), "nvfp4": (1, 16), BF16: (1, 1)}
_BLOCKS |= dict.fromkeys(("mxfp8", "mxfp4"), (1, 32))


@dataclass(frozen=True)
class Layout:
    """The parameters' names, without `w13_` for gate and up or `w2_` for down."""

    label: str
    format: str
    data: str = "weight"
    scales: str | None = "weight_scale"
    matrix_scales: str | None = None  # [E, 2] for gate and up, and [E] for down
    reciprocal: bool = False  # the matrix scales divide
    biases: bool = False  # the method loads them
    zero_points: str | None = None
    int4: Int4Source | None = None  # ragtile then creates the parameters

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return (1, int(self.format.removeprefix("int4_g"))) if self.int4 else _BLOCKS[self.format]


def plain_layout(dtype: torch.dtype) -> Layout:
    if dtype != torch.bfloat16:
        raise CannotServeError(f"its weights are {dtype}; try --dtype bfloat16")
    return Layout("BF16", BF16, scales=None, biases=True)


def int4_layout(source: Int4Source, hidden: int, intermediate: int) -> Layout:
    format = f"int4_g{source.group_for(hidden, intermediate)}"
    data, scales, zero_points = source.names
    stored = None if source.symmetric else zero_points
    return Layout("INT4", format, data, scales, zero_points=stored, int4=source)


def read_stack(layer: Any, layout: Layout, stack: str) -> Tensor | Quantized:
    """For one call. An engine may move a parameter between calls, as when it offloads."""

    def part(name: str | None) -> Any:
        return name and getattr(layer, f"{stack}_{name}").data

    data: Tensor = part(layout.data)
    if layout.format == BF16:
        return data
    scales, zero_points = part(layout.scales), part(layout.zero_points)
    if layout.int4:
        return Quantized(data.view(torch.uint8), scales, layout.format, zero_points=zero_points)
    spread = part("ragtile_scales" if layout.matrix_scales else None)
    if scales is None:
        return Quantized(data, spread, layout.format)
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return Quantized(data, scales, layout.format, global_scale=spread)
