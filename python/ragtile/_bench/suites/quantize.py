"""Checks and times the quantizers beside a plain cast, which moves about the same bytes."""

import torch

import ragtile
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import input_sets
from ragtile._bench.peers import comfy
from ragtile._bench.problems.conversions import Conversion, Tensors, conversions, variants


def ours(tensors: Tensors) -> Candidate:
    tolerance = tensors.problem.tolerance
    if tensors.problem.direction == "quantize":
        return Candidate(tensors.quantize, ragtile.dequantize, tolerance)
    return Candidate(lambda: ragtile.dequantize(tensors.q), tolerance=tolerance)


def _cast(tensors: Tensors) -> Candidate:
    tolerance = tensors.problem.tolerance
    if tensors.problem.direction == "quantize":
        return Candidate(lambda: tensors.x.to(torch.float8_e4m3fn), torch.Tensor.float, tolerance)
    return Candidate(lambda: tensors.cast.to(torch.bfloat16), tolerance=tolerance)


_PEERS: Makers[Tensors] = {"cast": _cast, "comfy-kitchen": comfy.convert}


def _rows(problem: Conversion, conditions: Conditions) -> list[Row]:
    torch.manual_seed(0)
    # Packed FP4 is the smallest input, at half a byte an element.
    least_bytes = problem.rows * problem.columns // (2 if problem.direction == "dequantize" else 1)
    count = input_sets(least_bytes, conditions.device)
    sets = [Tensors(problem, conditions.device) for _ in range(count)]
    row = Row(problem.name, {}, problem=vars(problem))
    makers = conditions.selected({OURS: ours, **_PEERS})
    compare(row, makers, sets, [sets[0].x.float()], conditions.sustained)
    moved = sets[0].x.nbytes + sets[0].q.data.nbytes + sets[0].q.scales.nbytes
    row.figures["ragtile (GB/s)"] = moved / row.microseconds[OURS].median / 1e3
    return [row]


SUITE = Suite(problems=conversions, peers=lambda _: _PEERS, rows=_rows)
VARIANTS = Suite(problems=variants, peers=lambda _: ["cast"], rows=_rows)
