"""The tensors that hold each format, and which formats multiply. The tables come from C++."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ragtile import _native
from ragtile._native import ROW_ALIGNMENT, SWIZZLE_COLUMNS, SWIZZLE_ROWS

BFLOAT16 = "bfloat16"  # a GEMM's plain rows or weights, which have no scales
FP8_1X128 = "fp8_1x128"
FP8_128X128 = "fp8_128x128"
FP8_PER_TOKEN = "fp8_per_token"  # rows in fp8_1x128 that have one scale each
ACTIVATION_FORMATS = (FP8_1X128, FP8_PER_TOKEN, BFLOAT16)
SCALE_LAYOUTS = ("row_major", "swizzled")
NIBBLE_ORDERS = ("low_first", "high_first")
SYMMETRIC_ZERO = 8
METHODS = ("nearest", "search")


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Format(NamedTuple):
    block_rows: int
    block_columns: int
    per_byte: int
    data_dtype: torch.dtype
    scale_dtype: torch.dtype
    has_global_scale: bool
    has_zero_points: bool  # They are optional, and its scales may have any float type.
    has_search: bool

    def data_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], ceil_div(shape[-1], self.per_byte))

    def scale_shape(self, shape: Sequence[int], swizzled: bool) -> tuple[int, ...]:
        columns = ceil_div(shape[-1], self.block_columns)
        if swizzled:
            rows = round_up(shape[-2], SWIZZLE_ROWS)
            return (*shape[:-2], rows, round_up(columns, SWIZZLE_COLUMNS))
        if self.block_rows == 1:
            return (*shape[:-1], columns)
        return (*shape[:-2], ceil_div(shape[-2], self.block_rows), columns)


FORMATS = {row[0]: Format(*row[1:]) for row in _native.formats()}
SEARCHED_FORMATS = tuple(name for name, format in FORMATS.items() if format.has_search)

GEMM_PAIRS = _native.gemm_pairs()
# For each format of weights, the formats of the rows that they multiply. The first is the default.
ROW_FORMATS = {
    weights: tuple(a for a, b in GEMM_PAIRS if b == weights) for _, weights in GEMM_PAIRS
}


def row_format(weight_format: str, activation_format: str | None) -> str:
    return activation_format or ROW_FORMATS[weight_format][0]


def is_per_row(global_scale: torch.Tensor, data: torch.Tensor) -> bool:
    """Whether a global scale is `[..., N, 1]`, and not one value for each matrix."""
    return global_scale.dim() == data.dim() > 1 and global_scale.shape[-2] != 1


def empty_aligned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor whose row stride is a multiple of `ROW_ALIGNMENT` elements."""
    strides = [1]
    # Long rows that need padding anyway get whole cache lines, which the GEMM reads faster.
    needs_lines = shape[-1] % ROW_ALIGNMENT and shape[-1] > 1024
    stride = round_up(shape[-1], 128 if needs_lines else ROW_ALIGNMENT)
    for size in reversed(shape[:-1]):
        strides.insert(0, stride)
        stride = stride * size
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def aligned_copy(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    return empty_aligned(data.shape, data.dtype, device).copy_(data)


def with_aligned_rows(data: torch.Tensor) -> torch.Tensor:
    """`data` if a GEMM can read it in place, and otherwise an aligned copy."""
    if data.is_meta:  # it has no memory to align
        return data
    if torch.compiler.is_compiling():  # a traced tensor has no address to check
        return aligned_copy(data, data.device)
    is_aligned = data.dim() <= _native.MAX_RANK and _native.has_aligned_rows(data)
    return data if is_aligned else aligned_copy(data, data.device)
