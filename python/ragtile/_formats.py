"""The tensors that hold each format. The arithmetic is in src/formats."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ragtile._checks import check_choice

ROW_ALIGNMENT = 16


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Format(NamedTuple):
    code: int  # ragtile_format
    block_rows: int
    block_columns: int
    data_dtype: torch.dtype
    scale_dtype: torch.dtype

    @property
    def per_byte(self) -> int:
        return 2 if self.data_dtype == torch.uint8 else 1

    def data_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], ceil_div(shape[-1], self.per_byte))

    def scale_shape(self, shape: Sequence[int], swizzled: bool) -> tuple[int, ...]:
        columns = ceil_div(shape[-1], self.block_columns)
        if swizzled:
            return (*shape[:-2], round_up(shape[-2], 128), round_up(columns, 4))
        if self.block_rows == 1:
            return (*shape[:-1], columns)
        return (*shape[:-2], ceil_div(shape[-2], self.block_rows), columns)


FORMATS = {
    "fp8_1x128": Format(1, 1, 128, torch.float8_e4m3fn, torch.float32),
    "fp8_128x128": Format(2, 128, 128, torch.float8_e4m3fn, torch.float32),
    "mxfp8": Format(3, 1, 32, torch.float8_e4m3fn, torch.float8_e8m0fnu),
    "mxfp4": Format(4, 1, 32, torch.uint8, torch.float8_e8m0fnu),
    "nvfp4": Format(5, 1, 16, torch.uint8, torch.float8_e4m3fn),
}


def checked_format(format: str, scale_layout: str, nibble_order: str) -> Format:
    check_choice("format", format, FORMATS)
    check_choice("scale_layout", scale_layout, ("row_major", "swizzled"))
    check_choice("nibble_order", nibble_order, ("low_first", "high_first"))
    spec = FORMATS[format]
    if scale_layout == "swizzled" and spec.scale_dtype == torch.float32:
        raise ValueError(f"scale_layout is 'swizzled', but {format} has only row-major scales")
    if nibble_order == "high_first" and spec.per_byte == 1:
        raise ValueError(f"nibble_order is 'high_first', but {format} has no nibbles")
    return spec


def check_rank(name: str, tensor: torch.Tensor, format: str, scale_layout: str) -> None:
    least = 2 if FORMATS[format].block_rows > 1 or scale_layout == "swizzled" else 1
    if tensor.dim() < least:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; {format} with {scale_layout} scales needs "
            f"{least} or more dimensions"
        )


def empty_aligned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor whose rows start a multiple of 16 elements apart."""
    strides = [1]
    # Where a gap is needed anyway, long rows get whole cache lines, which the GEMM reads faster.
    needs_lines = shape[-1] % ROW_ALIGNMENT and shape[-1] > 1024
    stride = round_up(shape[-1], 128 if needs_lines else ROW_ALIGNMENT)
    for size in reversed(shape[:-1]):
        strides.insert(0, stride)
        stride = stride * size
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def aligned_copy(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    return empty_aligned(data.shape, data.dtype, device).copy_(data)


def with_aligned_rows(data: torch.Tensor) -> torch.Tensor:
    """`data` if a GEMM can read it where it lies, and otherwise a copy."""
    *sizes, columns = data.shape
    *strides, column_stride = data.stride()
    spaced = all(
        size == 1 or (stride * data.element_size() % ROW_ALIGNMENT == 0 and stride >= columns)
        for size, stride in zip(sizes, strides, strict=True)
    )
    aligned = (column_stride == 1 or columns == 1) and data.data_ptr() % ROW_ALIGNMENT == 0
    return data if spaced and aligned else aligned_copy(data, data.device)
