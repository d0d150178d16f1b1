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
def gemm(
    out: Tensor,
    a_data: Tensor,
    a_scales: Tensor,
    b_data: Tensor,
    b_scales: Tensor,
    offs: Tensor | None,
    counts: Tensor | None,
    bias: Tensor | None,
    zero_tail: bool,
    validate: bool,
    max_sms: int,
    /,
) -> None: ...
