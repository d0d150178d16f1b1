"""DeepGEMM in each of its layouts, where it can be imported."""

from collections.abc import Callable
from types import ModuleType

import torch

import ragtile
from ragtile._bench.harness.candidate import Candidate, Unavailable
from ragtile._bench.peers.padding import Padding
from ragtile._bench.problems.dense import DenseOperands
from ragtile._bench.problems.grouped import Operands
from ragtile._bench.problems.training import FP8_ERROR, TrainingInputs
from ragtile._tensor.formats import ceil_div, round_up

_MOST_MASKED_ROWS = 512  # in a group, on average


def import_deepgemm(device: torch.device) -> ModuleType:
    if device.type != "cuda":
        raise Unavailable("it needs a GPU")
    try:
        import deep_gemm
    except ImportError as error:
        raise Unavailable(str(error)) from error
    deep_gemm.set_pdl(True)  # as ragtile's launches are
    module: ModuleType = deep_gemm
    return module


def _module(operands: Operands) -> ModuleType:
    module = import_deepgemm(operands.offs.device)
    if operands.problem.k % 16 or operands.problem.n % 8:
        raise Unavailable("it needs rows that are multiples of 16 bytes")
    return module


def _contiguous(
    operands: Operands, multiple: int
) -> tuple[Padding, Callable[[tuple[torch.Tensor, torch.Tensor]], torch.Tensor]]:
    deep_gemm = _module(operands)
    padding = Padding.to_multiple(operands, multiple)
    weights = (operands.b.data, operands.b.scales)

    def multiply(rows: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        out = operands.x.new_empty(len(padding.groups), operands.problem.n)
        deep_gemm.set_mk_alignment_for_contiguous_layout(multiple)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, weights, out, padding.groups)
        return out

    return padding, multiply


def contiguous(operands: Operands, multiple: int) -> Candidate:
    """The kernel alone, on input padded beforehand."""
    padding, multiply = _contiguous(operands, multiple)
    rows = padding.pad()
    return Candidate(lambda: multiply(rows), lambda result: result[padding.targets])


def pad_then_contiguous(operands: Operands) -> Candidate:
    padding, multiply = _contiguous(operands, 128)
    return Candidate(lambda: multiply(padding.pad()), lambda result: result[padding.targets])


def masked(operands: Operands) -> Candidate:
    """The kernel alone, on input laid out beforehand."""
    deep_gemm = _module(operands)
    sizes = operands.problem.sizes
    if sum(sizes) > _MOST_MASKED_ROWS * len(sizes):
        raise Unavailable(f"its masked layout is tried up to {_MOST_MASKED_ROWS} rows a group")
    groups, capacity = len(sizes), round_up(max(sizes), 128)
    padding = Padding(operands, [capacity] * groups)
    data, scales = (part.unflatten(0, (groups, capacity)) for part in padding.pad())
    rows = (data, scales.mT.contiguous().mT)
    weights = (operands.b.data, operands.b.scales)
    counts = torch.tensor(sizes, dtype=torch.int32, device=data.device)

    def run() -> torch.Tensor:
        out = operands.x.new_empty(groups, capacity, operands.problem.n)
        expected_rows = ceil_div(sum(sizes), groups)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(rows, weights, out, counts, expected_rows)
        return out

    return Candidate(run, lambda result: result.flatten(0, 1)[padding.targets])


def dense(operands: DenseOperands) -> Candidate:
    """The kernel alone, on rows quantized beforehand, with their scales in its layout."""
    deep_gemm = import_deepgemm(operands.x.device)
    rows = (operands.a.data, deep_gemm.get_mn_major_tma_aligned_tensor(operands.a.scales))
    assert isinstance(operands.weight, ragtile.Quantized)
    weight = (operands.weight.data, operands.weight.scales)

    def run() -> torch.Tensor:
        out = operands.x.new_empty(len(operands.x), operands.weight.shape[0])
        deep_gemm.fp8_gemm_nt(rows, weight, out)
        return out

    return Candidate(run)


def wgrad(inputs: TrainingInputs) -> Candidate:
    """The kernel alone. Each group is transposed and padded to 128 rows beforehand."""
    deep_gemm = import_deepgemm(inputs.x.device)
    if inputs.x.shape[1] % 16 or inputs.dy.shape[1] % 16:
        raise Unavailable("it needs N and K to be multiples of 16")

    def operand(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        groups = [rows[span].T for span in inputs.spans]
        padded = (torch.nn.functional.pad(group, (0, -group.shape[1] % 128)) for group in groups)
        parts = [ragtile.quantize(group, "fp8_1x128") for group in padded]
        scales = torch.cat([part.scales.T for part in parts]).contiguous().T
        return torch.cat([part.data.flatten() for part in parts]), scales

    dy, x = operand(inputs.dy), operand(inputs.x)
    padded_sizes = [round_up(span.stop - span.start, 128) for span in inputs.spans]
    on_device = inputs.offs.new_tensor(padded_sizes)
    total = torch.zeros_like(inputs.weight, dtype=torch.float32)

    def run() -> torch.Tensor:
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(dy, x, total, padded_sizes, on_device, total)
        return total

    fault = "in DeepGEMM 2.6.1 this kernel has a race, which its pull request 343 removes"
    return Candidate(run, tolerance=FP8_ERROR, known_fault=fault)
