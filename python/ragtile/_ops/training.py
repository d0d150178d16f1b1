"""The operators that `grouped_linear` needs besides the grouped GEMM."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._native import BLOCK_K, GROUP_ALIGNMENT
from ragtile._ops.operand import (
    Operand,
    encoding_of,
    for_native,
    from_block_fp8,
    layout_of,
    with_aligned_data,
)
from ragtile._ops.registry import operator
from ragtile._tensor.formats import FP8_128X128, Format, empty_aligned, round_up


class BothWays(NamedTuple):
    """A result that was not asked for has no elements."""

    data: Tensor
    scales: Tensor
    transposed_data: Tensor
    transposed_scales: Tensor

    def straight(self, format: str) -> Operand:
        return from_block_fp8(format, self.data, self.scales)

    def transposed(self, format: str) -> Operand:
        return from_block_fp8(format, self.transposed_data, self.transposed_scales)


def _empty_scales(x: Tensor, shape: Sequence[int], format: Format) -> Tensor:
    """Per-row scales are column-major, so that a tile's 128 scales are one contiguous write."""
    if format.block_rows > 1:
        return x.new_empty(shape, dtype=format.scale_dtype)
    return x.new_empty(*shape[:-2], shape[-1], shape[-2], dtype=format.scale_dtype).mT


def _empty_copy(x: Tensor, shape: tuple[int, ...], encoding: int | None) -> tuple[Tensor, Tensor]:
    if encoding is None:
        return x.new_empty(0, dtype=torch.float8_e4m3fn), x.new_empty(0, dtype=torch.float32)
    format = layout_of(encoding).format
    return (
        empty_aligned(shape, format.data_dtype, x.device),
        _empty_scales(x, format.scale_shape(shape, False), format),
    )


def _empty_k_grouped(x: Tensor, groups: int, format: Format) -> tuple[Tensor, Tensor]:
    """The layout of src/ops/transposed.hpp, written here because sizes may be symbolic."""
    rows, columns = x.shape
    width = rows + GROUP_ALIGNMENT * groups
    strides = (round_up(width, GROUP_ALIGNMENT), 1)
    block_rows, _ = format.scale_shape((columns, width), False)
    return (
        x.new_empty_strided((columns, width), strides, dtype=format.data_dtype),
        _empty_scales(x, (block_rows, rows // BLOCK_K + groups + 1), format),
    )


def _empty_both_ways(
    x: Tensor, offs: Tensor | None, encoding: int | None, transposed_encoding: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if offs is None or transposed_encoding is None:
        transposed = _empty_copy(x, tuple(x.mT.shape), transposed_encoding)
    else:
        transposed = _empty_k_grouped(x, offs.shape[0], layout_of(transposed_encoding).format)
    return *_empty_copy(x, tuple(x.shape), encoding), *transposed


def _fill_both_ways(
    out: Sequence[Tensor],
    x: Tensor,
    offs: Tensor | None,
    encoding: int | None,
    transposed_encoding: int | None,
) -> None:
    def operand(data: Tensor, scales: Tensor, encoding: int | None) -> Operand | None:
        return None if encoding is None else Operand(data, scales, None, encoding)

    straight = operand(out[0], out[1], encoding)
    _native.quantize_both_ways(straight, operand(out[2], out[3], transposed_encoding), x, offs)


@operator("quantize_both_ways", _empty_both_ways)
def _both_ways(
    x: Tensor, offs: Tensor | None, encoding: int | None, transposed_encoding: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if offs is None:
        _native.check_weight_sizes(x.shape)
    else:
        _native.check_grouped_rows(x.shape[0], x.shape[1], offs.shape[0])
    out = _empty_both_ways(x, offs, encoding, transposed_encoding)
    _fill_both_ways(out, x, offs, encoding, transposed_encoding)
    return out


def _encoding(format: str | None) -> int | None:
    return None if format is None else encoding_of(format)


def quantize_both_ways(
    x: Tensor, offs: Tensor | None, format: str | None, transposed_format: str | None
) -> BothWays:
    return BothWays(*_both_ways(x, offs, _encoding(format), _encoding(transposed_format)))


def empty_both_ways(x: Tensor, format: str, transposed_format: str | None) -> BothWays:
    """Room for the copies of a stack of matrices."""
    _native.check_weight_sizes(x.shape)
    return BothWays(*_empty_both_ways(x, None, _encoding(format), _encoding(transposed_format)))


def quantize_both_ways_into(
    out: BothWays, x: Tensor, offs: Tensor | None, format: str | None, transposed_format: str | None
) -> None:
    # C++ cannot see the negative bit, and no dispatcher resolves it on this path.
    x, offs = x.resolve_neg(), None if offs is None else offs.resolve_neg()
    _fill_both_ways(out, x, offs, _encoding(format), _encoding(transposed_format))


def _empty_transposed(weights: Operand) -> tuple[Tensor, Tensor]:
    *stack, rows, columns = weights.logical_shape()
    return _empty_copy(weights.data, (*stack, columns, rows), encoding_of(FP8_128X128))


@operator("requantize_transposed", _empty_transposed)
def requantize_transposed(weights: Operand) -> tuple[Tensor, Tensor]:
    out = _empty_transposed(weights)
    _native.requantize_transposed(from_block_fp8(FP8_128X128, *out), for_native(weights))
    return out


def _empty_weight_gradient(
    dtype: torch.dtype, dy: Operand, x: Operand, offs: Tensor, **_: object
) -> Tensor:
    return offs.new_empty(offs.shape[0], dy.data.shape[0], x.data.shape[0], dtype=dtype)


def _multiply_adds(dy: Operand, x: Operand, offs: Tensor, **_: object) -> int:
    columns, padded_rows = x.data.shape
    return dy.data.shape[0] * columns * (padded_rows - GROUP_ALIGNMENT * offs.shape[0])


@operator("weight_gradient", _empty_weight_gradient, multiply_adds=_multiply_adds)
def weight_gradient(
    dtype: torch.dtype, dy: Operand, x: Operand, offs: Tensor, max_sms: int
) -> Tensor:
    out = _empty_weight_gradient(dtype, dy, x, offs)
    # A hook that offloads saved tensors gives them back without their row stride.
    _native.weight_gradient(out, with_aligned_data(dy), with_aligned_data(x), offs, False, max_sms)
    return out


@operator("add_weight_gradient", writes=["out"], multiply_adds=_multiply_adds)
def add_weight_gradient(out: Tensor, dy: Operand, x: Operand, offs: Tensor, max_sms: int) -> None:
    _native.weight_gradient(out, with_aligned_data(dy), with_aligned_data(x), offs, True, max_sms)
    torch.autograd.graph.increment_version(out)


def _empty_bias_gradient(dy: Tensor, offs: Tensor) -> Tensor:
    return dy.new_empty(offs.shape[0], dy.shape[1], dtype=torch.float32)


@operator("bias_gradient", _empty_bias_gradient)
def bias_gradient(dy: Tensor, offs: Tensor) -> Tensor:
    out = _empty_bias_gradient(dy, offs)
    _native.bias_gradient(out, dy, offs)
    return out


def check_apart(name: str, accumulator: Tensor, others: Mapping[str, Tensor | None]) -> None:
    for other, tensor in others.items():
        # Asking for the address of a weight that a cache watches would look like a write to it.
        is_watched = tensor is not None and torch._C._is_cow_tensor(tensor)
        if tensor is not None and (
            not is_watched or tensor.untyped_storage() is accumulator.untyped_storage()
        ):
            _native.check_no_overlap(name, accumulator, other, tensor)


@operator("check_no_overlap", lambda offs, **_: offs.new_empty(offs.shape))
def check_no_overlap(
    offs: Tensor, accumulator: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Addresses are known only when an operator runs.

    It returns a copy of `offs` for the GEMM, because a compiler drops an operator with no result.
    """
    inputs = {"x": x, "weight": weight, "offs": offs, "bias": bias}
    check_apart("accumulate_into", accumulator, inputs)
    return offs.clone(memory_format=torch.contiguous_format)
