"""A padding kernel that runs at memory speed, so that the padded side gets a fair time."""

import torch
import triton
import triton.language as tl

_ROWS = 16
_SLICES = 8


@triton.jit  # type: ignore[untyped-decorator]
def _pad_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    sources: tl.tensor,
    padded_data: tl.tensor,
    padded_scales: tl.tensor,
    padded_rows: tl.tensor,
    pitch: tl.tensor,
    slices: tl.tensor,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    source = tl.load(sources + rows).to(tl.int64)
    columns = tl.program_id(0) * SLICES * 128 + tl.arange(0, SLICES * 128)[None, :]
    codes = tl.load(data + source * pitch + columns, (source >= 0) & (columns < pitch), other=0)
    blocks = tl.program_id(0) * SLICES + tl.arange(0, SLICES)[None, :]
    steps = tl.load(scales + source * slices + blocks, (source >= 0) & (blocks < slices), other=0)
    tl.store(padded_data + rows * pitch + columns, codes, columns < pitch)
    tl.store(padded_scales + blocks * padded_rows + rows, steps, blocks < slices)


def pad_rows(
    data: torch.Tensor,
    scales: torch.Tensor,
    sources: torch.Tensor,
    padded_data: torch.Tensor,
    padded_scales: torch.Tensor,
) -> None:
    """Row `i` of the padded tensors is row `sources[i]`, or zeros where that is negative."""
    rows, slices = padded_scales.shape
    _pad_kernel[triton.cdiv(slices, _SLICES), rows // _ROWS](
        data.view(torch.uint8),
        scales,
        sources,
        padded_data.view(torch.uint8),
        padded_scales,
        rows,
        data.stride(0),
        slices,
        _ROWS,
        _SLICES,
        num_warps=8,
    )
