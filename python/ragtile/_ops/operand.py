"""The one form in which a quantized tensor passes into an operator, and from there into C++."""

import itertools
from typing import NamedTuple

from torch import Tensor

import ragtile._native as _native
from ragtile._native import INTEGER_PARTS, UNUSED_COLUMN
from ragtile._tensor.checks import check_no_gradient, check_no_tangent, in_forward_mode
from ragtile._tensor.formats import (
    ACTIVATION_FORMATS,
    BFLOAT16,
    FORMATS,
    NIBBLE_ORDERS,
    SCALE_LAYOUTS,
    Format,
    aligned_copy,
    is_per_row,
    with_aligned_rows,
)
from ragtile._tensor.holder import Held
from ragtile._tensor.quantized import Quantized


class Operand(NamedTuple):
    """The parts of a `Quantized`. A plain BF16 tensor is an operand with no scales.

    All else is in one integer, because each argument of an operator costs host time.
    """

    data: Tensor
    scales: Tensor | None
    extra: Tensor | None  # the global scale, or the zero points
    encoding: int

    def logical_shape(self) -> tuple[int, ...]:
        if self.scales is None:
            return tuple(self.data.shape)
        per_byte, unused = layout_of(self.encoding).format.per_byte, self.encoding // UNUSED_COLUMN
        return *self.data.shape[:-1], self.data.shape[-1] * per_byte - unused

    def matrix_size(self) -> int:
        *_, rows, columns = self.logical_shape()
        return rows * columns


class Layout(NamedTuple):
    """What Python needs to know of an encoding."""

    format: Format
    swizzled: bool


_ENCODINGS = {
    (name, scales, nibbles): _native.encoding(name, scales == "swizzled", nibbles == "high_first")
    for name, scales, nibbles in itertools.product(FORMATS, SCALE_LAYOUTS, NIBBLE_ORDERS)
}
_LAYOUTS = {
    encoding + integers: Layout(FORMATS[name], scales == "swizzled")
    for (name, scales, _), encoding in _ENCODINGS.items()
    for integers in (0, INTEGER_PARTS)
}
_SWIZZLED = frozenset(encoding for encoding, layout in _LAYOUTS.items() if layout.swizzled)
_PLAIN = _native.encoding(BFLOAT16, False, False)
# An `activation_format`, as C++ takes it.
ROWS_AS = {None: 0} | {name: _native.encoding(name, False, False) for name in ACTIVATION_FORMATS}


def layout_of(encoding: int) -> Layout:
    return _LAYOUTS[encoding % UNUSED_COLUMN]


def encoding_of(
    format: str, scale_layout: str = "row_major", nibble_order: str = "low_first", columns: int = 0
) -> int:
    encoding = _ENCODINGS[format, scale_layout, nibble_order]
    # Only a 4-bit format looks at `columns`, so any other's compiled graph has no guard on it.
    return encoding + UNUSED_COLUMN if FORMATS[format].per_byte == 2 and columns % 2 else encoding


def from_quantized(q: Quantized) -> Operand:
    if isinstance(q, Held):
        encoding = _ENCODINGS[q.format, q.scale_layout, q.nibble_order] + INTEGER_PARTS
        data, scales, extra = q.integers
        if q.chosen_scale_dtype is not None:
            scales = scales.view(q.chosen_scale_dtype)
        return Operand(data, scales, extra, encoding + q.unused_columns * UNUSED_COLUMN)
    encoding = encoding_of(q.format, q.scale_layout, q.nibble_order, q.shape[-1])
    extra = q.zero_points if q.global_scale is None else q.global_scale
    return Operand(q.data, q.scales, extra, encoding)


def from_frozen(name: str, q: Quantized) -> Operand:
    """Refuses a part that requires or carries a gradient, since no operator would heed that."""
    data, scales, extra, _ = operand = from_quantized(q)
    for part in (data, scales, extra):
        if part is not None and part.requires_grad:
            for key, each in q._parts().items():
                check_no_gradient(f"{name}.{key}", each)
    if in_forward_mode():
        for key, each in q._parts().items():
            check_no_tangent(f"{name}.{key}", each)
    return operand


def from_block_fp8(format: str, data: Tensor, scales: Tensor) -> Operand:
    return Operand(data, scales, None, _ENCODINGS[format, "row_major", "low_first"])


def from_plain(tensor: Tensor) -> Operand:
    return Operand(tensor, None, None, _PLAIN)


def _is_for_each_matrix(extra: Tensor, q: Operand) -> bool:
    return layout_of(q.encoding).format.has_global_scale and not is_per_row(extra, q.data)


def for_native(operand: Operand) -> Operand:
    """C++ takes swizzled scales only if contiguous, and a scale for each matrix as a vector."""
    _, scales, extra, encoding = operand
    if extra is not None and extra.dim() > 1 and _is_for_each_matrix(extra, operand):
        operand = operand._replace(extra=extra.flatten())
    if encoding % UNUSED_COLUMN in _SWIZZLED and scales is not None:
        operand = operand._replace(scales=scales.contiguous())
    return operand


def with_aligned_data(operand: Operand) -> Operand:
    return Operand(with_aligned_rows(operand.data), *operand[1:])


def _has_even_rows(tensor: Tensor) -> bool:
    return tensor.dim() != 3 or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)


def scales_by_row(scales: Tensor, data: Tensor) -> Tensor:
    """Rows may share their scales. A row's one scale is given once, so that a copy keeps it one."""
    own = scales[..., :1] if scales.stride(-1) == 0 else scales
    return own.expand(*data.shape[:-1], -1)


def as_aligned_matrix(a: Operand) -> Operand:
    """A masked product reads all groups' rows as one matrix, so they must be evenly spaced."""
    data, scales = a.data, a.scales
    data = with_aligned_rows(data) if _has_even_rows(data) else aligned_copy(data, data.device)
    if scales is not None:
        scales = scales_by_row(scales, data)
        scales = scales if _has_even_rows(scales) else scales.contiguous()
    return a._replace(data=data, scales=scales)
