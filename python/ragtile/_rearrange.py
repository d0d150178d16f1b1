"""Moves a quantized weight's codes and scales about, without changing any value."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ragtile._formats import FORMATS, ceil_div
from ragtile._join import row_major_scales
from ragtile._quantized import Quantized, as_movable


def empty(
    shape: Sequence[int], format: str, device: torch.device | str, **layout: str
) -> Quantized:
    spec, swizzled = FORMATS[format], layout.get("scale_layout") == "swizzled"
    global_scale = torch.empty(shape[:-2], dtype=torch.float32, device=device)
    return Quantized(
        torch.empty(spec.data_shape(shape), dtype=spec.data_dtype, device=device),
        torch.empty(spec.scale_shape(shape, swizzled), dtype=spec.scale_dtype, device=device),
        format,
        global_scale=global_scale if spec.has_global_scale else None,
        shape=tuple(shape),
        **layout,
    )


def in_default_layout(q: Quantized) -> Quantized:
    data = q.data if q.nibble_order == "low_first" else q.data << 4 | q.data >> 4
    return Quantized(
        data, row_major_scales(q), q.format, global_scale=q.global_scale, shape=q.shape
    )


def has_square_blocks(format: str) -> bool:
    return FORMATS[format].block_rows == FORMATS[format].block_columns


def transposed(q: Quantized) -> Quantized:
    assert has_square_blocks(q.format)
    return Quantized(q.data.mT, q.scales.mT, q.format)


def row_count(shape: Sequence[int]) -> int:
    return math.prod(shape[:-1])


def _scale_rows(q: Quantized, rows: Tensor) -> Tensor:
    """The row of scales that each row of data uses. Both count through the whole stack."""
    height, block = q.shape[-2], FORMATS[q.format].block_rows
    return rows // height * ceil_div(height, block) + rows % height // block


def _as_rows(part: Tensor) -> Tensor:
    return as_movable(part).flatten(0, -2)


class RowSource:
    """Weights of one format and K, whose rows are numbered through all of them in turn.

    Args:
        headers: the weights, which may be on the meta device.
        read: gives the weight at an index. Only one is in memory at a time.
    """

    def __init__(self, headers: Sequence[Quantized], read: Callable[[int], Quantized]) -> None:
        self._headers, self._read = headers, read
        self._starts = [0, *itertools.accumulate(row_count(q.shape) for q in headers)]

    def _for_each_row(self, value: Callable[[int, Quantized, Tensor], Tensor]) -> Tensor:
        numbered = enumerate(self._headers)
        return torch.cat([value(i, q, torch.arange(row_count(q.shape))) for i, q in numbered])

    def can_take(self, rows: Tensor, global_scale: Callable[[int], Tensor]) -> bool:
        """Whether all `rows`, `[..., N]`, that would share a scale have the same one now."""
        spec = FORMATS[self._headers[0].format]
        if spec.block_rows > 1:
            blocks = self._for_each_row(lambda i, q, own: self._starts[i] + _scale_rows(q, own))
            return all(map(_are_uniform, blocks[rows].split(spec.block_rows, -1)))
        if not spec.has_global_scale:
            return True
        matrices = self._for_each_row(lambda i, q, own: self._starts[i] + own // q.shape[-2])
        if _are_uniform(matrices[rows]):
            return True

        def of_rows(index: int, q: Quantized, own: Tensor) -> Tensor:
            each = global_scale(index).flatten().expand(math.prod(q.shape[:-2]))
            return each[own // q.shape[-2]]

        return _are_uniform(self._for_each_row(of_rows)[rows])

    def take(self, rows: Tensor) -> Quantized:
        """A weight on the CPU, `[..., N, K]`, made of `rows` that pass `can_take`."""
        first = self._headers[0]
        if rows.shape == first.shape[:-1] and rows.flatten().equal(torch.arange(rows.numel())):
            return in_default_layout(self._read(0).to("cpu"))

        result = empty((*rows.shape, first.shape[-1]), first.format, "cpu")
        wanted, places = rows.flatten().sort()
        bounds = torch.searchsorted(wanted, torch.tensor(self._starts)).tolist()
        for index, (low, high) in enumerate(itertools.pairwise(bounds)):
            if low < high:
                source = in_default_layout(self._read(index).to("cpu"))
                _copy_rows(result, places[low:high], source, wanted[low:high] - self._starts[index])
        return result


def _are_uniform(values: Tensor) -> bool:
    return bool((values == values[..., :1]).all())


def _copy_rows(result: Quantized, places: Tensor, source: Quantized, rows: Tensor) -> None:
    _as_rows(result.data).index_copy_(0, places, _as_rows(source.data).index_select(0, rows))
    scales = _as_rows(source.scales).index_select(0, _scale_rows(source, rows))
    _as_rows(result.scales).index_copy_(0, _scale_rows(result, places), scales)
    if result.global_scale is not None and (each := source._matrix_scales()) is not None:
        scales = each.flatten()[rows // source.shape[-2]]
        result.global_scale.view(-1)[places // result.shape[-2]] = scales
