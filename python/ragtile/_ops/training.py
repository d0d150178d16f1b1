"""The operators that `grouped_linear` needs besides the grouped GEMM."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._native import BLOCK_K, GROUP_ALIGNMENT
from ragtile._ops.operand import (
    LAYOUTS,
    Operand,
    encoding_of,
    for_native,
    from_block_fp8,
    logical_shape,
    schema,
    with_aligned_data,
)
from ragtile._ops.registry import define, define_filling
from ragtile._tensor.formats import (
    FP8_1X128,
    FP8_128X128,
    Format,
    empty_aligned,
    round_up,
)


class BothWays(NamedTuple):
    """A result that was not asked for has no elements."""

    data: Tensor
    scales: Tensor
    transposed_data: Tensor
    transposed_scales: Tensor


def _empty_scales(x: Tensor, shape: Sequence[int], format: Format) -> Tensor:
    """Per-row scales are column-major, so that a tile's 128 scales are one contiguous write."""
    if format.block_rows > 1:
        return x.new_empty(shape, dtype=format.scale_dtype)
    return x.new_empty(*shape[:-2], shape[-1], shape[-2], dtype=format.scale_dtype).mT


def _empty_copy(x: Tensor, shape: tuple[int, ...], encoding: int | None) -> tuple[Tensor, Tensor]:
    if encoding is None:
        return x.new_empty(0, dtype=torch.float8_e4m3fn), x.new_empty(0, dtype=torch.float32)
    format = LAYOUTS[encoding].format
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
        transposed = _empty_k_grouped(x, offs.shape[0], LAYOUTS[transposed_encoding].format)
    return *_empty_copy(x, tuple(x.shape), encoding), *transposed


def _fill_both_ways(
    out: Sequence[Tensor],
    x: Tensor,
    offs: Tensor | None,
    encoding: int | None,
    transposed_encoding: int | None,
) -> None:
    def operand(data: Tensor, scales: Tensor, encoding: int | None) -> Operand | None:
        return None if encoding is None else (data, scales, None, encoding)

    straight = operand(out[0], out[1], encoding)
    _native.quantize_both_ways(straight, operand(out[2], out[3], transposed_encoding), x, offs)


def _run_both_ways(
    x: Tensor, offs: Tensor | None, encoding: int | None, transposed_encoding: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if offs is None:
        _native.check_weight_sizes(x.shape)
    else:
        _native.check_grouped_rows(x.shape[0], x.shape[1], offs.shape[0])
    out = _empty_both_ways(x, offs, encoding, transposed_encoding)
    _fill_both_ways(out, x, offs, encoding, transposed_encoding)
    return out


_both_ways = define(
    "quantize_both_ways",
    "(Tensor x, Tensor? offs, int? encoding, int? transposed_encoding)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run_both_ways,
    _empty_both_ways,
)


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


def _empty_transposed(
    data: Tensor, scales: Tensor, global_scale: Tensor | None, encoding: int
) -> tuple[Tensor, Tensor]:
    *stack, rows, columns = logical_shape(data, encoding)
    return _empty_copy(data, (*stack, columns, rows), encoding_of(FP8_128X128))


def _run_requantize(*weights: Any) -> tuple[Tensor, Tensor]:
    out = _empty_transposed(*weights)
    _native.requantize_transposed(from_block_fp8(FP8_128X128, *out), for_native(weights))
    return out


requantize_transposed = define(
    "requantize_transposed",
    f"({schema('weights')}) -> (Tensor, Tensor)",
    _run_requantize,
    _empty_transposed,
)


def gemm_operands(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> tuple[object, ...]:
    """All three products of training multiply the same pair of formats."""
    return *from_block_fp8(FP8_1X128, a, a_scales), *from_block_fp8(FP8_128X128, b, b_scales)


def _empty_weight_gradient(dtype: torch.dtype, *arguments: Any) -> Tensor:
    dy: Tensor = arguments[0]
    x, offs = arguments[4], arguments[8]
    return dy.new_empty(offs.shape[0], dy.shape[0], x.shape[0], dtype=dtype)


def _fill_weight_gradient(out: Tensor, arguments: Any, accumulate: bool) -> None:
    # A hook that offloads saved tensors gives them back without their row stride.
    dy, x = with_aligned_data(arguments[:4]), with_aligned_data(arguments[4:8])
    offs, max_sms = arguments[8:]
    _native.weight_gradient(out, dy, x, offs, accumulate, max_sms)


def _add_weight_gradient(out: Tensor, *arguments: Any) -> None:
    _fill_weight_gradient(out, arguments, accumulate=True)
    torch.autograd.graph.increment_version(out)


def check_apart(name: str, accumulator: Tensor, others: Mapping[str, Tensor | None]) -> None:
    for other, tensor in others.items():
        # Asking for the address of a weight that a cache watches would look like a write to it.
        is_watched = tensor is not None and torch._C._is_cow_tensor(tensor)
        if tensor is not None and (
            not is_watched or tensor.untyped_storage() is accumulator.untyped_storage()
        ):
            _native.check_no_overlap(name, accumulator, other, tensor)


def _check_no_overlap(
    out: Tensor, offs: Tensor, accumulator: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    inputs = {"x": x, "weight": weight, "offs": offs, "bias": bias}
    check_apart("accumulate_into", accumulator, inputs)
    out.copy_(offs)


_WGRAD_ARGUMENTS = f"{schema('dy')}, {schema('x')}, Tensor offs, int max_sms"
weight_gradient = define_filling(
    "weight_gradient",
    f"(ScalarType dtype, {_WGRAD_ARGUMENTS}) -> Tensor",
    _empty_weight_gradient,
    lambda out, _, *arguments: _fill_weight_gradient(out, arguments, accumulate=False),
)
add_weight_gradient = define(
    "add_weight_gradient",
    f"(Tensor(a!) out, {_WGRAD_ARGUMENTS}) -> ()",
    _add_weight_gradient,
    lambda *_: None,
)
bias_gradient = define_filling(
    "bias_gradient",
    "(Tensor dy, Tensor offs) -> Tensor",
    lambda dy, offs: dy.new_empty(offs.shape[0], dy.shape[1], dtype=torch.float32),
    _native.bias_gradient,
)
# Addresses are known only when an operator runs. It returns a copy of `offs` for the GEMM to use,
# because a compiler would drop an operator that has no result.
check_no_overlap = define_filling(
    "check_no_overlap",
    "(Tensor offs, Tensor accumulator, Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda offs, *_: offs.new_empty(offs.shape),
    _check_no_overlap,
)
