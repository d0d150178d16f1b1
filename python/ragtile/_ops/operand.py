"""Quantized weights as an operator's arguments, which must be tensors and plain values."""

from typing import Any

from ragtile._quantized import Quantized

_FIELDS = (
    "Tensor {}",
    "Tensor {}_scales",
    "Tensor? {}_global_scale",
    "str {}_format",
    "bool {}_swizzled",
    "bool {}_high_first",
    "SymInt {}_columns",
)
WEIGHT_FIELDS = len(_FIELDS)


def weight_schema(name: str) -> str:
    return ", ".join(field.format(name) for field in _FIELDS)


def weight_fields(q: Quantized) -> tuple[Any, ...]:
    layout = q.scale_layout == "swizzled", q.nibble_order == "high_first"
    return q.data, q.scales, q.global_scale, q.format, *layout, q.shape[-1]
