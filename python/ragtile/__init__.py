"""Padding-free FP8 grouped GEMM and low-precision quantizers for mixture-of-experts models."""

from ragtile import nn
from ragtile._checkpoints.load import load
from ragtile._gemm import gemm, grouped_gemm, masked_grouped_gemm
from ragtile._library import native as _backend
from ragtile._linear import grouped_linear
from ragtile._moe import moe
from ragtile._quantize import dequantize, quantize
from ragtile._quantized import Quantized
from ragtile._weight_cache import WeightCache

__version__ = _backend.VERSION
__all__ = [
    "Quantized",
    "WeightCache",
    "dequantize",
    "gemm",
    "grouped_gemm",
    "grouped_linear",
    "load",
    "masked_grouped_gemm",
    "moe",
    "nn",
    "quantize",
]
