"""Checks and times a grouped linear's three products beside its peers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import ragtile
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import input_sets
from ragtile._bench.peers import deepgemm, our_wgrad, pytorch
from ragtile._bench.problems.grouped import Problem
from ragtile._bench.problems.training import FP8_ERROR, TrainingInputs, training_problems

_Linear = Callable[[Tensor, Tensor, Tensor], Tensor]


def _step(inputs: TrainingInputs, linear: _Linear, weight: Tensor | None = None) -> Candidate:
    x = inputs.x.detach().requires_grad_()
    leaf = inputs.weight.detach().requires_grad_() if weight is None else weight

    def run() -> tuple[Tensor, ...]:
        y = linear(x, leaf, inputs.offs)
        return y.detach(), *torch.autograd.grad(y, (x, leaf), inputs.dy)

    return Candidate(run, tolerance=FP8_ERROR)


def _cached_step(inputs: TrainingInputs) -> Candidate:
    cache = ragtile.WeightCache(inputs.weight.detach().requires_grad_())
    return _step(inputs, lambda x, _, offs: ragtile.grouped_linear(x, cache, offs), cache.weight)


def _torch_step(inputs: TrainingInputs) -> Candidate:
    pytorch.require_grouped_kernels(inputs.x.device)
    return _step(inputs, lambda x, weight, offs: torch._grouped_mm(x, weight.mT, offs))


class _Job(NamedTuple):
    ours: Callable[[TrainingInputs], Candidate]
    peer: str
    theirs: Callable[[TrainingInputs], Candidate]
    products: slice = slice(None)


_TORCH_STEP = "torch BF16", _torch_step
_JOBS = {
    "step, weights cached": _Job(_cached_step, *_TORCH_STEP),
    "step": _Job(functools.partial(_step, linear=ragtile.grouped_linear), *_TORCH_STEP),
    "weight gradient": _Job(
        functools.partial(our_wgrad.wgrad, accumulate=False),
        "torch BF16",
        pytorch.wgrad_bf16,
        slice(2, None),
    ),
    "weight gradient, added": _Job(
        functools.partial(our_wgrad.wgrad, accumulate=True),
        "DeepGEMM",
        deepgemm.wgrad,
        slice(2, None),
    ),
}
_PEERS = dict.fromkeys(job.peer for job in _JOBS.values())


def _saved_share(inputs: TrainingInputs) -> float:
    """What the backward pass keeps of `x`, as a share of the BF16 that PyTorch keeps."""
    saved = []

    def record(tensor: Tensor) -> Tensor:
        saved.append(tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        ragtile.grouped_linear(inputs.x, inputs.weight.detach().requires_grad_(), inputs.offs)
    return sum(saved) / inputs.x.nbytes


def _rows(problem: Problem, conditions: Conditions) -> list[Row]:
    torch.manual_seed(0)
    count = input_sets(problem.least_bytes, conditions.device)
    sets = [TrainingInputs(problem, conditions.device) for _ in range(count)]
    references = sets[0].references()
    rows = []
    for name, job in _JOBS.items():
        if conditions.peers and job.peer not in conditions.peers:
            continue
        makers: Makers[TrainingInputs] = conditions.selected({OURS: job.ours, job.peer: job.theirs})
        row = Row(problem.name, {}, problem=problem.facts, job=name)
        rows.append(compare(row, makers, sets, references[job.products], conditions.sustained))
        if name == "step":
            row.figures["saved (% of BF16)"] = 100 * _saved_share(sets[0])
    return rows


SUITE = Suite(problems=training_problems, peers=lambda _: _PEERS, rows=_rows)
