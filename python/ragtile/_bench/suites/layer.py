"""Checks and times a whole expert layer beside its peers."""

import dataclasses
import functools
from collections.abc import Callable

import torch

import ragtile
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import input_sets, measure
from ragtile._bench.peers import deepgemm_layer, transformers_layer
from ragtile._bench.problems.layers import TOP_K, Layer, LayerProblem, layer_problems
from ragtile._bench.suites import layer_steps

_candidate = functools.partial(Candidate, tolerance=layer_steps.FP8_TOLERANCE)
_LEAST_TRAINING_TOKENS = 256


def _ours(layer: Layer) -> Candidate:
    gate_up, down = layer.fp8
    return _candidate(lambda: ragtile.moe(layer.hidden, gate_up, down, layer.ids, layer.weights))


def _transformers(layer: Layer) -> Candidate:
    forward = transformers_layer.grouped_bf16(layer)
    return _candidate(lambda: forward(layer.hidden, layer.gate_up, layer.down, layer.weights))


def _deepgemm(layer: Layer, multiple: int) -> Candidate:
    return _candidate(deepgemm_layer.with_glue(layer, multiple))


_PEERS: Makers[Layer] = {
    "DeepGEMM/128": functools.partial(_deepgemm, multiple=128),
    "DeepGEMM/64": functools.partial(_deepgemm, multiple=64),
    "transformers BF16": _transformers,
}


def _two_gemms(layer: Layer) -> Callable[[], object]:
    offs = layer.ids.flatten().bincount(minlength=layer.problem.experts).cumsum(0).int()
    slots = layer.problem.tokens * TOP_K
    inputs = [torch.randn(slots, weights.shape[2], device=offs.device) for weights in layer.fp8]
    rows = [ragtile.quantize(values, "fp8_1x128") for values in inputs]
    return lambda: [ragtile.grouped_gemm(a, b, offs) for a, b in zip(rows, layer.fp8, strict=True)]


def _rows(problem: LayerProblem, conditions: Conditions) -> list[Row]:
    device, sustained = conditions.device, conditions.sustained
    torch.manual_seed(0)
    torch.compiler.reset()  # each problem has its own compiled glue
    sets = [Layer(problem, device) for _ in range(input_sets(problem.least_bytes, device))]

    trains = problem.tokens >= _LEAST_TRAINING_TOKENS
    references = sets[0].references(with_gradients=trains)

    def timed(job: str, makers: Makers[Layer], checked: int) -> Row:
        row = Row(problem.name, {}, problem=dataclasses.asdict(problem), job=job)
        compare(row, conditions.selected(makers), sets, references[:checked], sustained)
        row.figures |= {f"{name} (MB)": size / 1e6 for name, size in row.allocated_bytes.items()}
        return row

    rows = [timed("forward", {OURS: _ours, **_PEERS}, 1)]
    gemms = measure({OURS: list(map(_two_gemms, sets))}, device, sustained)[OURS]
    rows[0].figures["x its GEMMs"] = rows[0].microseconds[OURS].median / gemms.median
    if trains:
        rows += (timed(name, *job) for name, job in layer_steps.JOBS.items())
    return rows


SUITE = Suite(problems=layer_problems, peers=lambda _: {**_PEERS, **layer_steps.PEERS}, rows=_rows)
