"""Ways of calling ragtile's GEMM."""

import torch

import ragtile
from ragtile._bench.harness.candidate import Candidate, Unavailable
from ragtile._bench.peers.padding import Padding
from ragtile._bench.problems.grouped import Operands
from ragtile._tensor.formats import empty_aligned

_SPARE_ROWS = 65536


def plain(operands: Operands) -> Candidate:
    return Candidate(lambda: ragtile.grouped_gemm(operands.a, operands.b, operands.offs))


def after_padding(operands: Operands) -> Candidate:
    padding = Padding.to_multiple(operands, 128)

    def run() -> torch.Tensor:
        a = ragtile.Quantized(*padding.pad(), "fp8_1x128")
        return ragtile.grouped_gemm(a, operands.b, padding.offs)

    return Candidate(run, lambda result: result[padding.targets])


def with_spare_rows(operands: Operands) -> Candidate:
    a, rows = operands.a, operands.problem.m
    data = empty_aligned((rows + _SPARE_ROWS, a.shape[1]), a.data.dtype, a.device)
    scales = a.scales.new_empty(len(data), a.scales.shape[1])
    data[:rows], scales[:rows] = a.data, a.scales
    roomy = ragtile.Quantized(data, scales, a.format)
    return Candidate(
        lambda: ragtile.grouped_gemm(roomy, operands.b, operands.offs, zero_tail=False),
        lambda result: result[:rows],
    )


def with_foreign_rows(operands: Operands) -> Candidate:
    """Contiguous operands that break the 16-byte rule, so that each call copies both."""
    if operands.a.data.is_contiguous():
        raise Unavailable("it differs only where K is not a multiple of 16")
    a, b = (
        ragtile.Quantized(q.data.contiguous(), q.scales, q.format) for q in (operands.a, operands.b)
    )
    return Candidate(lambda: ragtile.grouped_gemm(a, b, operands.offs))
