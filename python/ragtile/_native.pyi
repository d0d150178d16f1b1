from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

# format code, data, scales, global scale, swizzled, high nibble first, columns
Parts: TypeAlias = tuple[int, Tensor, Tensor, Tensor | None, bool, bool, int]

VERSION: str
CPU_INSTRUCTION_SET: str
CUDA_ARCHITECTURES: str
MAX_ROWS: int
MAX_COLUMNS: int
MAX_ELEMENTS: int

class LayoutError(ValueError): ...

def quantize(
    x: Tensor, out: Parts, pow2_scales: bool, find_global_scale: bool, zero_extend: bool, /
) -> None: ...
def dequantize(q: Parts, out: Tensor, /) -> None: ...

# out, a's data and scales, b's data and scales, offs or counts, bias, zero_tail, validate, max_sms
Gemm: TypeAlias = Callable[
    [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None, bool, bool, int], None
]

grouped_gemm: Gemm
masked_grouped_gemm: Gemm
gemm: Gemm

# out, a, b, offs or counts, bias, zero_tail, validate, max_sms
DecodingGemm: TypeAlias = Callable[
    [Tensor, Tensor, Parts, Tensor | None, Tensor | None, bool, bool, int], None
]

decoding_grouped_gemm: DecodingGemm
decoding_masked_grouped_gemm: DecodingGemm
decoding_gemm: DecodingGemm

# format code, data, scales
BlockFp8: TypeAlias = tuple[int, Tensor, Tensor]

def quantize_both_ways(
    x: Tensor, offs: Tensor | None, out: BlockFp8 | None, transposed: BlockFp8 | None, /
) -> None: ...
def weight_gradient(
    accumulate: bool,
    out: Tensor,
    dy: Tensor,
    dy_scales: Tensor,
    x: Tensor,
    x_scales: Tensor,
    offs: Tensor,
    max_sms: int,
    /,
) -> None: ...
def bias_gradient(out: Tensor, dy: Tensor, offs: Tensor, /) -> None: ...

# activation, clamp, up offset, interleaved
Gating: TypeAlias = tuple[int, float, float, bool]

def moe(
    out: Tensor,
    hidden: Tensor,
    gate_up: Parts,
    down: Parts,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gating: Gating,
    max_sms: int,
    allocate: Callable[[int], Tensor],
    /,
) -> None: ...
def guard(out: Tensor, numbers: Tensor, sample_now: Tensor, sample_then: Tensor, /) -> None: ...
def sort(ends: Tensor, places: Tensor, ids: Tensor, /) -> None: ...
def scatter(
    out: Tensor,
    out_scales: Tensor | None,
    tokens: Tensor,
    places: Tensor,
    weights: Tensor | None,
    /,
) -> None: ...
def combine(out: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None, /) -> None: ...
def slot_products(out: Tensor, tokens: Tensor, rows: Tensor, places: Tensor, /) -> None: ...
def gate(out: Tensor, both: Tensor, dy: Tensor | None, gating: Gating, /) -> None: ...
