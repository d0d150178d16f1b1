"""A padding kernel that runs at memory speed, so that the padded side gets a fair time."""

import torch
import triton
import triton.language as tl

_ROWS = 16
_K_BLOCKS = 8


@triton.jit  # type: ignore[untyped-decorator]
def _pad_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    sources: tl.tensor,
    padded_data: tl.tensor,
    padded_scales: tl.tensor,
    padded_rows: tl.tensor,
    row_stride: tl.tensor,
    k_blocks: tl.tensor,
    ROWS: tl.constexpr,
    K_BLOCKS: tl.constexpr,
) -> None:
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    source = tl.load(sources + rows).to(tl.int64)
    columns = tl.program_id(0) * K_BLOCKS * 128 + tl.arange(0, K_BLOCKS * 128)[None, :]
    codes = tl.load(
        data + source * row_stride + columns, (source >= 0) & (columns < row_stride), other=0
    )
    blocks = tl.program_id(0) * K_BLOCKS + tl.arange(0, K_BLOCKS)[None, :]
    values = tl.load(
        scales + source * k_blocks + blocks, (source >= 0) & (blocks < k_blocks), other=0
    )
    tl.store(padded_data + rows * row_stride + columns, codes, columns < row_stride)
    tl.store(padded_scales + blocks * padded_rows + rows, values, blocks < k_blocks)


def pad_rows(
    data: torch.Tensor,
    scales: torch.Tensor,
    sources: torch.Tensor,
    padded_data: torch.Tensor,
    padded_scales: torch.Tensor,
) -> None:
    """Row `i` of the padded tensors is row `sources[i]`, or zeros where that is negative."""
    rows, k_blocks = padded_scales.shape
    _pad_kernel[triton.cdiv(k_blocks, _K_BLOCKS), rows // _ROWS](
        data.view(torch.uint8),
        scales,
        sources,
        padded_data.view(torch.uint8),
        padded_scales,
        rows,
        data.stride(0),
        k_blocks,
        _ROWS,
        _K_BLOCKS,
        num_warps=8,
    )
