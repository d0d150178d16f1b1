"""Padding-free FP8 grouped GEMM and low-precision quantizers for mixture-of-experts models."""

import torch as _torch  # noqa: F401  (first, so that the compiled module shares its OpenMP runtime)

try:
    import ragtile._native as _native
except ModuleNotFoundError as error:
    raise ImportError(
        f"ragtile's compiled library, {__path__[0]}/_native.*.so, is missing; install ragtile again"
    ) from error

from ragtile import nn
from ragtile._checkpoints.load import load
from ragtile._dense import linear
from ragtile._gemm import gemm, grouped_gemm, masked_grouped_gemm
from ragtile._join import cat, stack
from ragtile._linear import grouped_linear
from ragtile._machine import gemm_kernels, supports
from ragtile._moe.layer import moe
from ragtile._moe.masked import masked_moe
from ragtile._ops.flops import register_flop_formulas as _register_flop_formulas
from ragtile._quantize import dequantize, quantize
from ragtile._quantized import Quantized
from ragtile._weight_cache import WeightCache

_register_flop_formulas()

__version__ = _native.version()
__all__ = [
    "Quantized",
    "WeightCache",
    "cat",
    "dequantize",
    "gemm",
    "gemm_kernels",
    "grouped_gemm",
    "grouped_linear",
    "linear",
    "load",
    "masked_grouped_gemm",
    "masked_moe",
    "moe",
    "nn",
    "quantize",
    "stack",
    "supports",
]
