"""Checks and times the GEMM of FP8 rows by weights that have scales for each of their rows."""

import torch

import ragtile
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import input_sets
from ragtile._bench.problems.grouped import Operands, Problem, workloads

_REQUANTIZED_ERROR = 0.06
_E4M3 = torch.float8_e4m3fn


def _quantized(weights: torch.Tensor, kind: str) -> ragtile.Quantized:
    if kind != "per-channel":
        return ragtile.quantize(weights, kind)
    scales = weights.abs().amax(-1, keepdim=True).float() / torch.finfo(_E4M3).max
    return ragtile.Quantized((weights / scales).to(_E4M3), scales, "fp8_1x128")


class _Operands(Operands):
    def __init__(self, problem: Problem, device: torch.device, kind: str) -> None:
        super().__init__(problem, device)
        self.weights = _quantized(self.w, kind)
        self.b = ragtile.quantize(ragtile.dequantize(self.weights), "fp8_128x128")

    def reference(self) -> torch.Tensor:
        rows, weights = (ragtile.dequantize(q, torch.float32) for q in (self.a, self.weights))
        groups = zip(self.problem.spans, weights, strict=True)
        return torch.cat([rows[span] @ weight.T for span, weight in groups])


def _ours(o: _Operands) -> Candidate:
    return Candidate(lambda: ragtile.grouped_gemm(o.a, o.weights, o.offs))


def _block_fp8(o: _Operands) -> Candidate:
    return Candidate(lambda: ragtile.grouped_gemm(o.a, o.b, o.offs), tolerance=_REQUANTIZED_ERROR)


_PEERS: Makers[_Operands] = {"ragtile block FP8": _block_fp8}


def _row(problem: Problem, kind: str, conditions: Conditions) -> Row:
    torch.manual_seed(0)
    count = input_sets(problem.least_bytes // 2, conditions.device)
    sets = [_Operands(problem, conditions.device, kind) for _ in range(count)]
    row = Row(problem.name, {}, problem=problem.facts, job=kind)
    makers = conditions.selected({OURS: _ours, **_PEERS})
    return compare(row, makers, sets, [sets[0].reference()], conditions.sustained)


def _rows(problem: Problem, conditions: Conditions) -> list[Row]:
    return [_row(problem, kind, conditions) for kind in ("per-channel", "fp8_1x128", "mxfp4")]


SUITE = Suite(problems=workloads, peers=lambda _: _PEERS, rows=_rows)
