"""Random weights in each format, and what a product with them rounds."""

import torch
from torch import Tensor

import ragtile

BF16 = "bf16"
BLOCK_FP8 = "fp8_128x128"
INT4 = ("int4_g32", "int4_g128")

Weights = Tensor | ragtile.Quantized


def random_weights(shape: tuple[int, ...], format: str, device: torch.device) -> Weights:
    """Normal values, scaled so that a product keeps its input's variance."""
    values = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=shape[-1] ** -0.5)
    return values if format == BF16 else ragtile.quantize(values, format)


def values_of(weights: Weights, dtype: torch.dtype = torch.float32) -> Tensor:
    return weights.to(dtype) if isinstance(weights, Tensor) else ragtile.dequantize(weights, dtype)


def as_multiplied(rows: Tensor, in_fp8: bool) -> Tensor:
    """In FP32, the values that a product takes for `rows`."""
    rows = rows.bfloat16()
    if in_fp8:
        return ragtile.dequantize(ragtile.quantize(rows, "fp8_1x128"), torch.float32)
    return rows.float()
