"""Checks and times a whole expert layer beside its peers."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

import ragtile
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import input_sets, measure
from ragtile._bench.peers import deepgemm_layer, transformers_layer
from ragtile._bench.problems.layers import TOP_K, Layer, LayerProblem, layer_problems

# The references start from the unquantized weights and activations.
_candidate = functools.partial(Candidate, tolerance=0.15)
_LEAST_TRAINING_TOKENS = 256


def _ours(layer: Layer) -> Candidate:
    gate_up, down = layer.fp8
    return _candidate(lambda: ragtile.moe(layer.hidden, gate_up, down, layer.ids, layer.weights))


def _transformers(layer: Layer) -> Candidate:
    forward = transformers_layer.grouped_bf16(layer)
    return _candidate(lambda: forward(layer.hidden, layer.gate_up, layer.down, layer.weights))


def _deepgemm(layer: Layer, multiple: int) -> Candidate:
    return _candidate(deepgemm_layer.with_glue(layer, multiple))


def _step(layer: Layer, leaves: list[Tensor], forward: Callable[[], Tensor]) -> Candidate:
    def run() -> tuple[Tensor, ...]:
        result = forward()
        # The routing weights' gradient is timed too, but its rows are too short to check.
        return result.detach(), *torch.autograd.grad(result, leaves, layer.dy)[:3]

    return _candidate(run, lambda results: [result.flatten(1) for result in results])


def _our_step(layer: Layer) -> Candidate:
    hidden, *matrices, weights = leaves = layer.leaves()
    gate_up, down = map(ragtile.WeightCache, matrices)
    return _step(layer, leaves, lambda: ragtile.moe(hidden, gate_up, down, layer.ids, weights))


def _transformers_step(layer: Layer) -> Candidate:
    leaves = layer.leaves()
    return _step(layer, leaves, functools.partial(transformers_layer.grouped_bf16(layer), *leaves))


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

    def timed(job: str, makers: Makers[Layer], with_gradients: bool) -> Row:
        row = Row(problem.name, {}, problem=dataclasses.asdict(problem), job=job)
        compare(
            row, conditions.selected(makers), sets, sets[0].references(with_gradients), sustained
        )
        row.figures |= {f"{name} (MB)": size / 1e6 for name, size in row.allocated_bytes.items()}
        return row

    rows = [timed("forward", {OURS: _ours, **_PEERS}, with_gradients=False)]
    gemms = measure({OURS: list(map(_two_gemms, sets))}, device, sustained)[OURS]
    rows[0].figures["x its GEMMs"] = rows[0].microseconds[OURS].median / gemms.median
    if problem.tokens >= _LEAST_TRAINING_TOKENS:
        steps = {OURS: _our_step, "transformers BF16": _transformers_step}
        rows.append(timed("step, weights cached", steps, with_gradients=True))
    return rows


SUITE = Suite(problems=layer_problems, peers=lambda _: _PEERS, rows=_rows)
