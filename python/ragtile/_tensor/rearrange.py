"""Moves a quantized weight's codes and scales about, without changing any value."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ragtile._tensor.formats import FORMATS, FP8_1X128
from ragtile._tensor.join import common_grid, row_major_scales, zero_points_of
from ragtile._tensor.quantized import Quantized, as_movable, global_scale_column, is_per_tensor


def empty(
    shape: Sequence[int],
    format: str,
    device: torch.device | str,
    *,
    scale_dtype: torch.dtype | None = None,
    symmetric: bool = True,
    **layout: str,
) -> Quantized:
    spec, swizzled = FORMATS[format], layout.get("scale_layout") == "swizzled"
    global_scale = torch.empty(shape[:-2], dtype=torch.float32, device=device)
    blocks = spec.scale_shape(shape, swizzled)
    return Quantized(
        torch.empty(spec.data_shape(shape), dtype=spec.data_dtype, device=device),
        torch.empty(blocks, dtype=scale_dtype or spec.scale_dtype, device=device),
        format,
        global_scale=global_scale if spec.has_global_scale else None,
        zero_points=None if symmetric else torch.empty(blocks, dtype=torch.uint8, device=device),
        shape=tuple(shape),
        **layout,
    )


def in_default_layout(q: Quantized) -> Quantized:
    data = q.data if q.nibble_order == "low_first" else q.data << 4 | q.data >> 4
    return Quantized(
        data,
        row_major_scales(q),
        q.format,
        global_scale=q.global_scale,
        zero_points=q.zero_points,
        shape=q.shape,
    )


def can_transpose(q: Quantized) -> bool:
    return FORMATS[q.format].block_rows == FORMATS[q.format].block_columns or is_per_tensor(q)


def transposed(q: Quantized) -> Quantized:
    assert can_transpose(q)
    return Quantized(q.data.mT, q.scales.mT, q.format)


def row_count(shape: Sequence[int]) -> int:
    return math.prod(shape[:-1])


def _rows_in(scales: Tensor, q: Quantized, rows: Tensor) -> Tensor:
    """The row of `scales` that each row of `q` uses. Both count through the whole stack."""
    height, scale_height = q.shape[-2], scales.shape[-2]
    block = height if scale_height == 1 else FORMATS[q.format].block_rows
    return rows // height * scale_height + rows % height // block


def _as_rows(part: Tensor) -> Tensor:
    return as_movable(part).flatten(0, -2)


class RowSource:
    """Weights of one format and K, whose rows are numbered through all of them in turn.

    Their `headers` may be on the meta device.
    """

    def __init__(self, headers: Sequence[Quantized]) -> None:
        self._headers = headers
        self._starts = [0, *itertools.accumulate(row_count(q.shape) for q in headers)]

    def _for_each_row(self, value: Callable[[int, Quantized, Tensor], Tensor]) -> Tensor:
        numbered = enumerate(self._headers)
        return torch.cat([value(i, q, torch.arange(row_count(q.shape))) for i, q in numbered])

    def _keeps_matrices_apart(self, rows: Tensor) -> bool:
        matrices = self._for_each_row(lambda i, q, own: self._starts[i] + own // q.shape[-2])
        return _are_uniform(matrices[rows])

    def _share_global_scales(self, rows: Tensor, scale_ids: Callable[[int], Tensor]) -> bool:
        if any(global_scale_column(q).shape[-2] != 1 for q in self._headers):
            return False

        def of_rows(index: int, q: Quantized, own: Tensor) -> Tensor:
            return scale_ids(index)[own // q.shape[-2]]

        return self._keeps_matrices_apart(rows) or _are_uniform(self._for_each_row(of_rows)[rows])

    def header_for(self, rows: Tensor, scale_ids: Callable[[int], Tensor]) -> Quantized | None:
        """A weight on the meta device that can hold `rows`, `[..., N]`, exactly.

        None if rows with different scales would share a block. For the weight at an index,
        `scale_ids` gives each matrix a number, and equal numbers mean equal global scales.
        """
        first = self._headers[0]
        spec = FORMATS[first.format]
        if spec.block_rows > 1:
            blocks = self._for_each_row(
                lambda i, q, own: self._starts[i] + _rows_in(q.scales, q, own)
            )
            if not all(map(_are_uniform, blocks[rows].split(spec.block_rows, -1))):
                return None
        shape, (dtype, symmetric) = (*rows.shape, first.shape[-1]), common_grid(self._headers)
        header = empty(shape, first.format, "meta", scale_dtype=dtype, symmetric=symmetric)
        scales, each = header.scales, header.global_scale
        if all(map(is_per_tensor, self._headers)) and self._keeps_matrices_apart(rows):
            scales = scales[..., :1, :1]
        elif first.format == FP8_1X128 and all(q.scales.shape[-1] == 1 for q in self._headers):
            scales = scales[..., :1]
        if each is not None and not self._share_global_scales(rows, scale_ids):
            each = each.new_empty(*rows.shape, 1)
        return header._with_parts(header.data, scales, each, header.zero_points)

    def widened(self, header: Quantized) -> Quantized:
        """For INT4, `header` with the type of scales and the zero points that these rows have."""
        if not FORMATS[header.format].has_zero_points:
            return header
        dtype, symmetric = common_grid(self._headers)
        return empty(header.shape, header.format, "meta", scale_dtype=dtype, symmetric=symmetric)

    def take(self, rows: Tensor, header: Quantized, read: Callable[[int], Quantized]) -> Quantized:
        """`rows` as a weight on the CPU, with the shapes of a `header` that can hold them.

        `read` gives the weight at an index. Only one is in memory at a time.
        """
        first = self._headers[0]
        if _shapes(header) == _shapes(first) and rows.flatten().equal(torch.arange(rows.numel())):
            return in_default_layout(read(0).to("cpu"))

        result = header._map(lambda part: torch.empty(part.shape, dtype=part.dtype, device="cpu"))
        wanted, places = rows.flatten().sort()
        bounds = torch.searchsorted(wanted, torch.tensor(self._starts)).tolist()
        for index, (low, high) in enumerate(itertools.pairwise(bounds)):
            if low < high:
                source = in_default_layout(read(index).to("cpu"))
                _copy_rows(result, places[low:high], source, wanted[low:high] - self._starts[index])
        return result


def _are_uniform(values: Tensor) -> bool:
    return bool((values == values[..., :1]).all())


def _shapes(q: Quantized) -> list[tuple[torch.Size, torch.dtype]]:
    return [(part.shape, part.dtype) for part in q._parts().values()]


def _copy_rows(result: Quantized, places: Tensor, source: Quantized, rows: Tensor) -> None:
    def copy_scales(to: Tensor, of: Tensor) -> None:
        """One side may have a single scale for a row, which the other then repeats."""
        width = to.shape[-1]
        scales = _as_rows(of).index_select(0, _rows_in(of, source, rows))[:, :width]
        _as_rows(to).index_copy_(0, _rows_in(to, result, places), scales.expand(-1, width))

    _as_rows(result.data).index_copy_(0, places, _as_rows(source.data).index_select(0, rows))
    copy_scales(result.scales, source.scales.to(result.scales.dtype))
    if result.zero_points is not None:
        copy_scales(result.zero_points, zero_points_of(source))
    if result.global_scale is not None:
        copy_scales(global_scale_column(result), global_scale_column(source))
