"""`stack` and `cat`. They copy codes and scales, and never round."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ragtile._native import SWIZZLE_COLUMNS, SWIZZLE_ROWS, check_limits
from ragtile._tensor.checks import are_concrete
from ragtile._tensor.formats import FORMATS, FP8_1X128, SYMMETRIC_ZERO, with_aligned_rows
from ragtile._tensor.quantized import Quantized, as_movable, check_quantized, global_scale_column

_REQUANTIZE = "dequantize the parts, join them with torch.cat, and quantize the result"
_ROW_RUNS = 4  # a swizzled tile takes its rows from this many runs in turn


def _checked_parts(qs: Iterable[Quantized], *, same_rows: bool) -> list[Quantized]:
    if isinstance(qs, Quantized):
        raise TypeError("qs is one Quantized; it must be a list of them")
    parts = list(qs)
    if not parts:
        raise ValueError("qs is empty; it must hold at least one Quantized")
    for index, part in enumerate(parts):
        check_quantized(f"qs[{index}]", part)
        if len(part.shape) < 2:
            raise ValueError(f"qs[{index}] has shape {list(part.shape)}; it must hold matrices")
        for name in ("format", "scale_layout", "nibble_order", "device"):
            own, first = getattr(part, name), getattr(parts[0], name)
            if own != first:
                raise ValueError(f"qs[{index}] has {name} {own}, but qs[0] has {first}")
        rows = part.shape[-2] if same_rows else parts[0].shape[-2]
        if (*part.shape[:-2], rows, part.shape[-1]) != parts[0].shape:
            raise ValueError(
                f"qs[{index}] has shape {list(part.shape)}, but qs[0] has {list(parts[0].shape)}; "
                + ("they must be equal" if same_rows else "only their rows may differ")
            )
    *leading, rows, columns = parts[0].shape
    if same_rows:
        joined = [len(parts), *leading, rows, columns]
    else:
        joined = [*leading, sum(part.shape[-2] for part in parts), columns]
    if are_concrete(*joined):
        check_limits("the result", joined)
    return _on_common_grids(parts) if FORMATS[parts[0].format].has_zero_points else parts


def zero_points_of(q: Quantized) -> Tensor:
    if q.zero_points is None:
        return q.data.new_full((), SYMMETRIC_ZERO).expand(q.scales.shape)
    return q.zero_points


def common_grid(qs: Sequence[Quantized]) -> tuple[torch.dtype, bool]:
    """The type of scales that holds all of theirs, and whether all are symmetric."""
    dtypes = {q.scales.dtype for q in qs}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    return dtype, all(q.zero_points is None for q in qs)


def _on_common_grids(qs: Sequence[Quantized]) -> list[Quantized]:
    dtype, symmetric = common_grid(qs)
    return [
        q._with_parts(q.data, q.scales.to(dtype), None, None if symmetric else zero_points_of(q))
        for q in qs
    ]


def _joined_scales(scales: Sequence[Tensor], parts: Sequence[Quantized]) -> Tensor:
    """For scales that a row or a matrix may share. One for each matrix stays so if all agree."""
    first = scales[0]
    per_matrix = all(own.shape[-2:] == (1, 1) for own in scales)
    can_compare = not (first.is_meta or torch.compiler.is_compiling())
    if per_matrix and can_compare and all(own.equal(first) for own in scales[1:]):
        return first.clone()
    width = torch.broadcast_shapes(*(own.shape[-1:] for own in scales))
    each = zip(scales, parts, strict=True)
    return torch.cat([own.expand(*part.shape[:-1], *width) for own, part in each], -2)


def _swap_swizzle(scales: Tensor, first_axis: int, second_axis: int) -> Tensor:
    """The two layouts differ only in the order of two axes within each band of 128 rows."""
    bands = scales.shape[-2] // SWIZZLE_ROWS
    axes = (bands, first_axis, SWIZZLE_ROWS // _ROW_RUNS, second_axis, SWIZZLE_COLUMNS)
    return scales.reshape(*scales.shape[:-2], *axes).transpose(-4, -2).reshape(scales.shape)


def row_major_scales(q: Quantized) -> Tensor:
    if q.scale_layout == "row_major":
        return q.scales
    *_, rows, columns = FORMATS[q.format].scale_shape(q.shape, swizzled=False)
    tiles = q.scales.shape[-1] // SWIZZLE_COLUMNS
    scales = _swap_swizzle(as_movable(q.scales), tiles, _ROW_RUNS)
    return scales[..., :rows, :columns].view(q.scales.dtype)


def _swizzled(scales: Tensor) -> Tensor:
    rows, columns = scales.shape[-2:]
    padded = pad(scales, (0, -columns % SWIZZLE_COLUMNS, 0, -rows % SWIZZLE_ROWS))
    return _swap_swizzle(padded, _ROW_RUNS, padded.shape[-1] // SWIZZLE_COLUMNS)


def stack(qs: Iterable[Quantized]) -> Quantized:
    """Stacks tensors of one format and shape along a new first dimension."""
    parts = _checked_parts(qs, same_rows=True)
    each = [part._matrices() for part in parts]
    # Scales that rows or blocks share are repeated only if another part has more.
    stacked = {
        name: torch.stack(torch.broadcast_tensors(*(as_movable(own[name]) for own in each)))
        for name in each[0]
    }
    return parts[0]._with_matrices(stacked | {"data": with_aligned_rows(stacked["data"])})


def cat(qs: Iterable[Quantized]) -> Quantized:
    """Joins matrices, or stacks of them, along their rows.

    Parts whose per-tensor scales or global scales differ give a result with one for each row.
    Raises `ValueError` unless the result can decode to exactly the parts' values.
    """
    parts = _checked_parts(qs, same_rows=False)
    block_rows = FORMATS[parts[0].format].block_rows
    for index, part in enumerate(parts[:-1]):
        if part.shape[-2] % block_rows:
            raise ValueError(
                f"qs[{index}] has {part.shape[-2]} rows, which is not a multiple of {block_rows}, "
                f"so a block of {part.format} would span two parts; {_REQUANTIZE}"
            )
    data = torch.cat([as_movable(part.data) for part in parts], -2)
    if parts[0].format == FP8_1X128:
        scales = _joined_scales([part.scales for part in parts], parts)
    else:
        scales = torch.cat([as_movable(row_major_scales(part)) for part in parts], -2)
    if parts[0].scale_layout == "swizzled":
        scales = _swizzled(scales)
    joined = {"data": with_aligned_rows(data), "scales": scales}
    if parts[0].global_scale is not None:
        joined["global_scale"] = _joined_scales([global_scale_column(q) for q in parts], parts)
    if parts[0].zero_points is not None:
        joined["zero_points"] = torch.cat([zero_points_of(q) for q in parts], -2)
    return parts[0]._with_matrices(joined)
