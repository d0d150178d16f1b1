"""Checks and times ungrouped products, from one row to thousands, beside their peers."""

import functools
from collections.abc import Sequence

import torch

import ragtile
from ragtile._bench.harness import plots
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import OURS, Row, times_floor
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.peers import deepgemm, pytorch
from ragtile._bench.problems.dense import DenseOperands, DenseProblem, dense_problems

_PEERS: Makers[DenseOperands] = {"DeepGEMM": deepgemm.dense, "torch BF16": pytorch.linear_bf16}


def _ours(operands: DenseOperands) -> Candidate:
    if operands.problem.call == "gemm":
        return Candidate(lambda: ragtile.gemm(operands.a, operands.weight))
    return Candidate(lambda: ragtile.linear(operands.x, operands.weight))


def _rows(problem: DenseProblem, conditions: Conditions) -> list[Row]:
    torch.manual_seed(0)
    key = (problem.n, problem.k, problem.format)
    weights = conditions.shared(key, lambda: problem.weights(conditions.device))
    sets = [DenseOperands(problem, weight) for weight in weights]
    floor = conditions.ceilings.floor_microseconds(problem.flops, sets[0].least_bytes)
    # Each call has the peer that starts from the same kind of rows.
    peer = "DeepGEMM" if problem.call == "gemm" else "torch BF16"
    makers: Makers[DenseOperands] = conditions.selected({OURS: _ours, peer: _PEERS[peer]})
    row = Row(problem.name, {}, problem=problem.facts, job=problem.kind)
    compare(row, makers, sets, [sets[0].reference()], conditions.sustained)
    row.add_floor(floor)
    return [row]


def _summary(rows: Sequence[Row], conditions: Conditions) -> dict[str, float]:
    return conditions.ceilings.summary() | times_floor(rows)


SUITE = Suite(
    problems=dense_problems,
    peers=lambda _: _PEERS,
    rows=_rows,
    summary=_summary,
    draw=functools.partial(plots.times_by_size, size="m", down="kind", across="shape"),
)
