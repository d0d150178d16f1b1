"""Padding-free FP8 grouped GEMM and low-precision quantizers for mixture-of-experts models."""

import torch as _torch  # noqa: F401  (first, so that the compiled module shares its OpenMP runtime)

try:
    import ragtile._native as _native
except ModuleNotFoundError as error:
    raise ImportError(
        f"ragtile's compiled library, {__path__[0]}/_native.*.so, is missing; install ragtile again"
    ) from error

from ragtile import _stored, nn
from ragtile._checkpoints.readers.contents import load
from ragtile._functional.expert_cache import CachedStack, ExpertCache
from ragtile._functional.gemm import gemm, grouped_gemm, masked_grouped_gemm
from ragtile._functional.grouped_linear import grouped_linear
from ragtile._functional.linear import linear, norm_linear
from ragtile._functional.machine import gemm_kernels, supports, why_gpu_is_unusable
from ragtile._functional.masked_moe import masked_moe
from ragtile._functional.moe import moe
from ragtile._functional.quantize import dequantize, quantize, quantize_into
from ragtile._functional.route import norm_route, route
from ragtile._ops.dense import Norm
from ragtile._tensor.join import cat, stack
from ragtile._tensor.quantized import Quantized
from ragtile._training.weight_cache import WeightCache

_stored.open_moved_classes()

__version__ = _native.version()
__all__ = [
    "CachedStack",
    "ExpertCache",
    "Norm",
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
    "norm_linear",
    "norm_route",
    "quantize",
    "quantize_into",
    "route",
    "stack",
    "supports",
    "why_gpu_is_unusable",
]
