"""PyTorch's ways of doing a GEMM."""

import torch

import ragtile
from ragtile._bench.harness.candidate import Candidate, Unavailable
from ragtile._bench.problems.dense import DenseOperands
from ragtile._bench.problems.grouped import Operands
from ragtile._bench.problems.training import FP8_ERROR, TrainingInputs
from ragtile._bench.problems.weights import values_of

# These start from the unquantized values, so they differ from the reference by FP8's rounding.
_OTHER_ROUNDING = 0.1
_MOST_GROUPS = 1023


def has_grouped_kernels(device: torch.device) -> bool:
    """On other GPUs it refuses FP8, and loops over BF16 on the host, which no graph can capture."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] in (9, 10)


def require_grouped_kernels(device: torch.device) -> None:
    if not has_grouped_kernels(device):
        raise Unavailable("PyTorch has grouped kernels only for sm_90 and sm_100")


def _require_supported(operands: Operands) -> None:
    require_grouped_kernels(operands.x.device)
    if len(operands.problem.sizes) > _MOST_GROUPS:
        raise Unavailable(f"it takes at most {_MOST_GROUPS} groups")
    if operands.problem.n % 16 or operands.problem.k % 16:
        raise Unavailable("it needs N and K to be multiples of 16")


def grouped_bf16(operands: Operands) -> Candidate:
    _require_supported(operands)
    return Candidate(
        lambda: torch._grouped_mm(operands.x, operands.w.mT, operands.offs),
        tolerance=_OTHER_ROUNDING,
    )


def _by_row(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = values.abs().amax(-1).float() / 448
    return (values / scales[..., None]).to(torch.float8_e4m3fn), scales


def grouped_fp8(operands: Operands) -> Candidate:
    """One scale for each row, which is less work than block scales."""
    _require_supported(operands)
    (a, a_scales), (b, b_scales) = _by_row(operands.x), _by_row(operands.w)
    return Candidate(
        lambda: torch._scaled_grouped_mm(
            a, b.mT, a_scales, b_scales, operands.offs, out_dtype=torch.bfloat16
        ),
        tolerance=_OTHER_ROUNDING,
    )


def _dequantized(operands: Operands) -> tuple[torch.Tensor, torch.Tensor]:
    x, w = (ragtile.dequantize(q, torch.float32) for q in (operands.a, operands.b))
    return x, w


def _matmul_by_group(operands: Operands, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(operands.problem.m, operands.problem.n)
    for group, span in enumerate(operands.problem.spans):
        torch.mm(x[span], w[group].T, out=out[span])
    return out


def matmul_fp32(operands: Operands) -> Candidate:
    x, w = _dequantized(operands)
    return Candidate(lambda: _matmul_by_group(operands, x, w))


def dequantize_then_matmul(operands: Operands) -> Candidate:
    return Candidate(lambda: _matmul_by_group(operands, *_dequantized(operands)))


def linear_bf16(operands: DenseOperands) -> Candidate:
    weight = values_of(operands.weight, torch.bfloat16)
    return Candidate(
        lambda: torch.nn.functional.linear(operands.x, weight), tolerance=_OTHER_ROUNDING
    )


def wgrad_bf16(inputs: TrainingInputs) -> Candidate:
    require_grouped_kernels(inputs.x.device)
    return Candidate(
        lambda: torch._grouped_mm(inputs.dy.T, inputs.x, inputs.offs), tolerance=FP8_ERROR
    )
