"""Checks and times the GEMM on microscaled weights, beside FP8 and BF16 ones of the same values."""

import torch

import ragtile
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import input_sets
from ragtile._bench.peers import pytorch
from ragtile._bench.problems.grouped import Operands, Problem, workloads

_FP8_ERROR = 0.06


class _Operands(Operands):
    def __init__(self, problem: Problem, device: torch.device, format: str) -> None:
        super().__init__(problem, device)
        self.microscaled = ragtile.quantize(self.w, format)
        self.w = ragtile.dequantize(self.microscaled)
        self.b = ragtile.quantize(self.w, "fp8_128x128")

    def reference(self) -> torch.Tensor:
        weights = ragtile.dequantize(self.microscaled, torch.float32)
        groups = zip(self.problem.spans, weights, strict=True)
        return torch.cat([self.x[span].float() @ weight.T for span, weight in groups])


def _ours(o: _Operands) -> Candidate:
    return Candidate(lambda: ragtile.grouped_gemm(o.x, o.microscaled, o.offs))


def _our_fp8(o: _Operands) -> Candidate:
    return Candidate(lambda: ragtile.grouped_gemm(o.a, o.b, o.offs), tolerance=_FP8_ERROR)


_PEERS: Makers[_Operands] = {"ragtile FP8": _our_fp8, "torch BF16": pytorch.grouped_bf16}


def _problems(device: torch.device) -> list[Problem]:
    if device.type == "cpu":
        return [problem for problem in workloads(device) if problem.suite == "decode"]
    return [p for p in workloads(device) if p.suite in ("decode", "prefill") and p.m >= 256]


def _row(problem: Problem, format: str, conditions: Conditions) -> Row:
    torch.manual_seed(0)
    count = input_sets(problem.least_bytes // 2, conditions.device)
    sets = [_Operands(problem, conditions.device, format) for _ in range(count)]
    row = Row(problem.name, {}, problem=problem.facts, job=f"{format} {problem.suite}")
    makers = conditions.selected({OURS: _ours, **_PEERS})
    return compare(row, makers, sets, [sets[0].reference()], conditions.sustained)


def _rows(problem: Problem, conditions: Conditions) -> list[Row]:
    return [_row(problem, format, conditions) for format in ("nvfp4", "mxfp4", "mxfp8")]


SUITE = Suite(problems=_problems, peers=lambda _: _PEERS, rows=_rows)
