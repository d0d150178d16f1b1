"""Padding-free FP8 grouped GEMM and low-precision quantizers for mixture-of-experts models."""

from ragtile._gemm import gemm, grouped_gemm, masked_grouped_gemm
from ragtile._library import native as _backend
from ragtile._quantize import dequantize, quantize
from ragtile._quantized import Quantized

__version__ = _backend.VERSION
__all__ = ["Quantized", "dequantize", "gemm", "grouped_gemm", "masked_grouped_gemm", "quantize"]
