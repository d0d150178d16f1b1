"""The one form in which a quantized tensor passes into an operator, and from there into C++.

It is four arguments: data, scales, global scale and encoding. The encoding is one integer, because
each argument costs host time. Plain BF16 rows are an operand with no scales.
"""

import itertools
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

import ragtile._native as _native
from ragtile._tensor.formats import (
    BFLOAT16,
    FORMATS,
    NIBBLE_ORDERS,
    SCALE_LAYOUTS,
    Format,
    aligned_copy,
    is_per_row,
    with_aligned_rows,
)

if TYPE_CHECKING:
    from ragtile._tensor.quantized import Quantized

Operand = tuple[Tensor, Tensor | None, Tensor | None, int]


class Layout(NamedTuple):
    """What Python needs to know of an encoding."""

    format: Format
    swizzled: bool
    odd: bool  # each row ends in half a byte


_CHOICES = list(itertools.product(FORMATS, SCALE_LAYOUTS, NIBBLE_ORDERS, (False, True)))
_ENCODINGS = {
    (name, scales, nibbles, odd): _native.encoding(
        name, scales == "swizzled", nibbles == "high_first", odd
    )
    for name, scales, nibbles, odd in _CHOICES
}
LAYOUTS = {
    encoding: Layout(FORMATS[name], scales == "swizzled", odd)
    for (name, scales, _, odd), encoding in _ENCODINGS.items()
}
_SWIZZLED = frozenset(encoding for encoding, layout in LAYOUTS.items() if layout.swizzled)
_PLAIN = _native.encoding(BFLOAT16, False, False, False)


def schema(name: str, optional: bool = False) -> str:
    data = f"Tensor? {name}" if optional else f"Tensor {name}"
    return f"{data}, Tensor? {name}_scales, Tensor? {name}_global_scale, int {name}_encoding"


def encoding_of(
    format: str, scale_layout: str = "row_major", nibble_order: str = "low_first", columns: int = 0
) -> int:
    # Only FP4 looks at `columns`, so a compiled graph of another format has no guard on it.
    if FORMATS[format].per_byte == 2 and columns % 2:
        return _ENCODINGS[format, scale_layout, nibble_order, True]
    return _ENCODINGS[format, scale_layout, nibble_order, False]


def logical_shape(data: Tensor, encoding: int) -> tuple[int, ...]:
    format, _, odd = LAYOUTS[encoding]
    return *data.shape[:-1], data.shape[-1] * format.per_byte - int(odd)


def from_quantized(q: "Quantized") -> Operand:
    encoding = encoding_of(q.format, q.scale_layout, q.nibble_order, q.shape[-1])
    return q.data, q.scales, q.global_scale, encoding


def from_block_fp8(format: str, data: Tensor, scales: Tensor) -> Operand:
    return data, scales, None, encoding_of(format)


def from_plain(rows: Tensor) -> Operand:
    return rows, None, None, _PLAIN


def for_native(operand: Operand) -> Operand:
    """C++ takes swizzled scales only if contiguous, and a scale for each matrix as a vector."""
    data, scales, global_scale, encoding = operand
    if global_scale is not None and global_scale.dim() > 1 and not is_per_row(global_scale, data):
        global_scale = global_scale.flatten()
    if encoding in _SWIZZLED and scales is not None:
        scales = scales.contiguous()
    return data, scales, global_scale, encoding


def with_aligned_data(operand: Operand) -> Operand:
    return with_aligned_rows(operand[0]), *operand[1:]


def _has_even_rows(tensor: Tensor) -> bool:
    return tensor.dim() != 3 or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)


def as_aligned_matrix(a: Operand) -> Operand:
    """A masked product reads all groups' rows as one matrix, so they must be evenly spaced."""
    data, scales, global_scale, encoding = a
    data = with_aligned_rows(data) if _has_even_rows(data) else aligned_copy(data, data.device)
    if scales is not None:
        scales = scales.expand(*data.shape[:-1], -1)  # A matrix's rows may share one scale.
        scales = scales if _has_even_rows(scales) else scales.contiguous()
    return data, scales, global_scale, encoding
