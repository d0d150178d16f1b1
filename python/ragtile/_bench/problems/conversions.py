"""The quantizers' problems, and random inputs for them."""

import functools
import itertools
from dataclasses import dataclass

import torch

import ragtile
from ragtile._formats import FORMATS

COMFY_FORMATS = ("mxfp8", "nvfp4")


@dataclass(frozen=True)
class Conversion:
    direction: str
    format: str
    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"{self.direction}-{self.format}-{self.rows}x{self.columns}"

    @property
    def tolerance(self) -> float:
        """Rounding leaves a row of normal values about 2.7% off in FP8, and 10 to 13% in FP4."""
        return 0.16 if self.format.endswith("fp4") else 0.04


def conversions(device: torch.device) -> list[Conversion]:
    shapes = [(256, 1024), (4096, 4096)]
    if device.type == "cuda":
        shapes += [(4097, 4112), (16384, 7168)]
    return [
        Conversion(direction, format, *shape)
        for shape, direction, format in itertools.product(
            shapes, ("quantize", "dequantize"), FORMATS
        )
    ]


class Tensors:
    """One input set. Formats that comfy-kitchen has are laid out as it lays them out."""

    def __init__(self, problem: Conversion, device: torch.device) -> None:
        self.problem = problem
        self.x = torch.randn(problem.rows, problem.columns, dtype=torch.bfloat16, device=device)
        self.cast = self.x.to(torch.float8_e4m3fn)
        nvfp4 = problem.format == "nvfp4"
        self.quantize = functools.partial(
            ragtile.quantize,
            self.x,
            problem.format,
            global_scale=self.x.abs().max().float() / 2688 if nvfp4 else None,
            scale_layout="swizzled" if problem.format in COMFY_FORMATS else "row_major",
            nibble_order="high_first" if nvfp4 else "low_first",
        )
        self.q = self.quantize()
