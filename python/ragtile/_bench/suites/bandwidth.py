"""How much of the memory's bandwidth an expert layer uses, with weights that no cache holds."""

import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import ragtile
from ragtile._bench.harness import plots
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.peers import pytorch_layer
from ragtile._bench.problems.tokens import Batch, Experts, Model, TokensProblem
from ragtile._bench.problems.weights import BF16, BLOCK_FP8, Weights, values_of

SHARE = "share of bandwidth (%)"
# The weights are copied until they fill this many bytes, and each call takes the next copy.
UNCACHED_BYTES = 2**29
# With more tokens, arithmetic sets the pace, wherever the weights lie.
_MOST_WAITING_TOKENS = 16

_MODELS = (Model("granite-1b", 32, 1024, 512, 8), Model("qwen30b-16e", 16, 2048, 768, 8))
_FORMATS = ("mxfp4", "nvfp4", "int4_g128", BLOCK_FP8, "mxfp8", BF16)
# The peer does not round its rows to FP8, and the reference may.
_FP8_ERROR, _BF16_ERROR = 0.08, 0.02

_Stacks = tuple[Weights, Weights]


def _copies(stacks: _Stacks) -> list[_Stacks]:
    count = math.ceil(UNCACHED_BYTES / sum(stack.nbytes for stack in stacks))
    return [stacks, *(copy.deepcopy(stacks) for _ in range(count - 1))]


class _Layers:
    """Equal layers, in their format and in BF16."""

    def __init__(self, model: Model, format: str, device: torch.device) -> None:
        self.experts = Experts(model, format, device)
        self.ours = _copies((self.experts.gate_up, self.experts.down))

    @functools.cached_property
    def plain(self) -> list[_Stacks]:
        if self.experts.format == BF16:
            return self.ours
        gate_up, down = (values_of(stack, torch.bfloat16) for stack in self.ours[0])
        return _copies((gate_up, down))


class _Turn(NamedTuple):
    layers: _Layers
    number: int
    batch: Batch

    def candidate(self, layer: Callable[..., Tensor], copies: list[_Stacks]) -> Candidate:
        batch, stacks = self.batch, copies[self.number % len(copies)]
        run = functools.partial(layer, batch.hidden, *stacks, batch.ids, batch.weights)
        return Candidate(run, tolerance=_FP8_ERROR if batch.experts.has_fp8_rows else _BF16_ERROR)


def _ours(turn: _Turn) -> Candidate:
    return turn.candidate(
        functools.partial(ragtile.moe, **turn.batch.experts.options), turn.layers.ours
    )


_PEERS: Makers[_Turn] = {
    "torch BF16/by expert": lambda turn: turn.candidate(pytorch_layer.by_expert, turn.layers.plain),
    "torch BF16/grouped": lambda turn: turn.candidate(pytorch_layer.grouped, turn.layers.plain),
}


def _routings(problem: TokensProblem) -> list[Tensor]:
    """One token's routings have no expert in common, so together they read the whole layer."""
    if problem.tokens > 1:
        return problem.routings()[:1]
    return list(torch.randperm(problem.model.experts).view(-1, 1, problem.model.top_k))


def _rows(problem: TokensProblem, conditions: Conditions) -> list[Row]:
    torch.manual_seed(0)
    key = (problem.model, problem.format)
    layers = conditions.shared(key, lambda: _Layers(*key, conditions.device))
    batches = [Batch(layers.experts, ids) for ids in _routings(problem)]
    copies = len(layers.ours) if problem.tokens <= _MOST_WAITING_TOKENS else 1
    turns = [_Turn(layers, number, batch) for batch in batches for number in range(copies)]
    row = Row(problem.name, {}, problem=problem.facts, job=f"t{problem.tokens}")
    makers = conditions.selected({OURS: _ours, **_PEERS})
    compare(row, makers, turns, [batches[0].reference()], conditions.sustained)
    least_bytes, ceilings = batches[0].least_bytes, conditions.ceilings
    row.add_floor(ceilings.floor_microseconds(problem.flops, least_bytes))
    bytes_per_second = least_bytes / row.microseconds[OURS].median * 1e6
    row.figures[SHARE] = 100 * bytes_per_second / ceilings.read_bytes_per_second
    return [row]


SUITE = Suite(
    problems=lambda _: [
        TokensProblem(model, format, tokens)
        for model in _MODELS
        for format in _FORMATS
        for tokens in (1, 16, 256)
    ],
    peers=lambda device: _PEERS if device.type == "cpu" else (),
    rows=_rows,
    summary=lambda _, conditions: conditions.ceilings.summary(),
    draw=functools.partial(plots.times_by_size, size="tokens", down="format", across="model"),
)
