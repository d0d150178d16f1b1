"""The quantizers' problems, and random inputs for them."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch

import ragtile
from ragtile._tensor.formats import FORMATS

COMFY_FORMATS = ("mxfp8", "nvfp4")

# Other ways to call `quantize`, with their formats. In each, NVFP4 finds its own global scale.
_VARIANTS = {
    "default": ["nvfp4"],
    "transposed": list(FORMATS),
    "search": ["mxfp4", "nvfp4"],
    "weighted-search": ["mxfp4", "nvfp4"],
}


@dataclass(frozen=True)
class Conversion:
    direction: str
    format: str
    rows: int
    columns: int
    variant: str = ""  # one of _VARIANTS

    @property
    def name(self) -> str:
        parts = (self.direction, self.format, f"{self.rows}x{self.columns}", self.variant)
        return "-".join(filter(None, parts))

    @property
    def tolerance(self) -> float:
        """Rounding leaves a row of normal values about 2.7% off in FP8, and 10 to 13% in FP4."""
        return 0.16 if self.format.endswith("fp4") else 0.04


def _shapes(device: torch.device) -> list[tuple[int, int]]:
    large = [(4097, 4112), (16384, 7168)] if device.type == "cuda" else []
    return [(256, 1024), (4096, 4096), *large]


def conversions(device: torch.device) -> list[Conversion]:
    return [
        Conversion(direction, format, *shape)
        for shape, direction, format in itertools.product(
            _shapes(device), ("quantize", "dequantize"), FORMATS
        )
    ]


def variants(device: torch.device) -> list[Conversion]:
    return [
        Conversion("quantize", format, *shape, variant)
        for shape in _shapes(device)
        for variant, formats in _VARIANTS.items()
        for format in formats
    ]


def _comfy_options(format: str, x: torch.Tensor) -> dict[str, Any]:
    """The layout that comfy-kitchen writes, for the formats that it has."""
    options: dict[str, Any] = {"scale_layout": "swizzled"} if format in COMFY_FORMATS else {}
    if format == "nvfp4":
        options |= {"global_scale": x.abs().max().float() / 2688, "nibble_order": "high_first"}
    return options


class Tensors:
    """One input set."""

    def __init__(self, problem: Conversion, device: torch.device) -> None:
        self.problem = problem
        self.x = torch.randn(problem.rows, problem.columns, dtype=torch.bfloat16, device=device)
        options = {} if problem.variant else _comfy_options(problem.format, self.x)
        if problem.variant == "transposed":
            self.x = self.x.T.contiguous().T
        if problem.variant.endswith("search"):
            options["method"] = "search"
        if problem.variant == "weighted-search":
            options["importance"] = torch.rand(problem.columns, device=device) + 0.5
        self.cast = self.x.to(torch.float8_e4m3fn)
        self.quantize = functools.partial(ragtile.quantize, self.x, problem.format, **options)
        self.q = self.quantize()
