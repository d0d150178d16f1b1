"""Checks and times a layer whose experts come through an `ExpertCache`, beside resident ones."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

import ragtile
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import measure
from ragtile._bench.problems.tokens import SMALL, Batch, Experts, TokensProblem, tokens_problems
from ragtile._bench.problems.weights import BLOCK_FP8, Weights

_RESIDENT = "resident"
_LAYERS = 8
_COPIED_BYTES = 2**26


@dataclass(frozen=True)
class CacheProblem:
    layer: TokensProblem
    percent: int  # of all layers' experts that the pool holds

    @property
    def name(self) -> str:
        return f"{self.layer.name}-pool{self.percent}"


def _problems(device: torch.device) -> list[CacheProblem]:
    chosen = {(SMALL.name, BLOCK_FP8), ("qwen30b", BLOCK_FP8), ("gpt-oss-20b", "mxfp4")}
    layers = [
        each
        for each in tokens_problems(device)
        if (each.model.name, each.format) in chosen and each.tokens in (1, 16, 256, 4096)
    ]
    return [CacheProblem(layer, percent) for percent in (100, 25) for layer in layers]


class _Model:
    """Equal layers in one cache."""

    def __init__(self, problem: CacheProblem, device: torch.device) -> None:
        self.experts = Experts(problem.layer.model, problem.layer.format, device)
        stacks = self.experts.gate_up, self.experts.down
        slots = _LAYERS * problem.layer.model.experts * problem.percent // 100
        self.cache = ragtile.ExpertCache(ragtile.ExpertCache.size_for(*stacks, slots), device)
        self.pairs = [self.cache.add(*stacks) for _ in range(_LAYERS)]


class _Turn(NamedTuple):
    batch: Batch
    pair: tuple[ragtile.CachedStack, ragtile.CachedStack]

    def candidate(self, stacks: Sequence[Weights | ragtile.CachedStack]) -> Candidate:
        batch, (gate_up, down) = self.batch, stacks
        operands = batch.hidden, gate_up, down, batch.ids, batch.weights
        return Candidate(
            functools.partial(ragtile.moe, *operands, **batch.experts.options), tolerance=0
        )


_MAKERS: Makers[_Turn] = {
    OURS: lambda turn: turn.candidate(turn.pair),
    _RESIDENT: lambda turn: turn.candidate((turn.batch.experts.gate_up, turn.batch.experts.down)),
}


@functools.cache
def _copied_bytes_per_microsecond(device: torch.device) -> float:
    source = torch.ones(_COPIED_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    copy = functools.partial(torch.empty_like(source, device=device).copy_, source, True)
    return _COPIED_BYTES / measure({"copy": [copy]}, device)["copy"].median


def _rows(problem: CacheProblem, conditions: Conditions) -> list[Row]:
    torch.manual_seed(0)
    layer, device = problem.layer, conditions.device
    key = layer.model, layer.format, problem.percent
    model = conditions.shared(key, lambda: _Model(problem, device))
    routings = layer.routings()[: max(16 // layer.tokens, 2)]
    batches = [Batch(model.experts, ids) for ids in routings]
    turns = [
        _Turn(batches[(step + number) % len(batches)], pair)
        for step in range(len(batches))
        for number, pair in enumerate(model.pairs)
    ]
    row = Row(problem.name, {}, problem=layer.facts, job=f"a pool of {problem.percent}%")
    reference = _MAKERS[_RESIDENT](turns[0]).run()
    assert isinstance(reference, torch.Tensor)
    compare(row, conditions.selected(_MAKERS), turns, [reference], conditions.sustained)

    before = model.cache.stats().misses
    for turn in turns:
        _MAKERS[OURS](turn).run()
    missed = (model.cache.stats().misses - before) / len(turns) * model.experts.bytes_each
    row.figures["missed (MB)"] = missed / 1e6
    row.figures["their plain copy (us)"] = missed / _copied_bytes_per_microsecond(device)
    return [row]


SUITE = Suite(
    problems=_problems,
    peers=lambda _: [_RESIDENT],
    rows=_rows,
    summary=lambda _, conditions: {
        "plain copy (GB/s)": _copied_bytes_per_microsecond(conditions.device) / 1e3
    },
)
