"""Checks and times a grouped linear's three products beside its peers."""

import functools
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

import ragtile
from ragtile._bench.candidate import Candidate, Unavailable
from ragtile._bench.deepgemm_peers import import_deepgemm
from ragtile._bench.problems import Problem, uniform_sizes, workloads
from ragtile._bench.race import Makers, race
from ragtile._bench.report import OURS, Report, Row
from ragtile._bench.timing import input_sets
from ragtile._formats import round_up
from ragtile._machine import describe
from ragtile._ops.training import (
    ROWS,
    SQUARES,
    add_weight_gradient,
    quantize_both_ways,
    weight_gradient,
)

# The references are the unquantized products.
_FP8_ERROR = 0.05
_Linear = Callable[[Tensor, Tensor, Tensor], Tensor]


def problems(device: torch.device) -> list[Problem]:
    if device.type == "cpu":
        return [Problem("training", "small-groups", 512, 768, uniform_sizes(1024, 4))]
    return [p for p in workloads(device) if p.name == "paper-example" or p.name.endswith("-32k")]


class _Inputs:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.spans = problem.spans
        self.x, self.dy = normal(problem.m, problem.k), normal(problem.m, problem.n)
        self.weight = normal(len(self.spans), problem.n, problem.k)
        self.offs = problem.offsets(device)

    def references(self) -> list[Tensor]:
        """The output, the input's gradient and the weight's."""
        x, dy = self.x.float(), self.dy.float()
        groups = list(zip(self.spans, self.weight, strict=True))
        return [
            torch.cat([x[span] @ weight.float().T for span, weight in groups]),
            torch.cat([dy[span] @ weight.float() for span, weight in groups]),
            torch.stack([dy[span].T @ x[span] for span in self.spans]),
        ]


def _step(inputs: _Inputs, linear: _Linear, weight: Tensor | None = None) -> Candidate:
    x = inputs.x.detach().requires_grad_()
    leaf = inputs.weight.detach().requires_grad_() if weight is None else weight

    def run() -> tuple[Tensor, ...]:
        y = linear(x, leaf, inputs.offs)
        return y.detach(), *torch.autograd.grad(y, (x, leaf), inputs.dy)

    return Candidate(run, tolerance=_FP8_ERROR)


def _cached_step(inputs: _Inputs) -> Candidate:
    cache = ragtile.WeightCache(inputs.weight.detach().requires_grad_())
    return _step(inputs, lambda x, _, offs: ragtile.grouped_linear(x, cache, offs), cache.weight)


def _torch_linear(x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return torch._grouped_mm(x, weight.mT, offs)


def _our_gradient(inputs: _Inputs, accumulate: bool) -> Candidate:
    dy = quantize_both_ways(inputs.dy, inputs.offs, None, ROWS)[2:]
    x = quantize_both_ways(inputs.x, inputs.offs, None, SQUARES)[2:]
    operands = (*dy, *x, inputs.offs, 0)
    if not accumulate:
        return Candidate(lambda: weight_gradient(torch.bfloat16, *operands), tolerance=_FP8_ERROR)
    total = torch.zeros_like(inputs.weight, dtype=torch.float32)
    return Candidate(lambda: add_weight_gradient(total, *operands) or total, tolerance=_FP8_ERROR)


def _torch_gradient(inputs: _Inputs) -> Candidate:
    return Candidate(
        lambda: torch._grouped_mm(inputs.dy.T, inputs.x, inputs.offs), tolerance=_FP8_ERROR
    )


def _deepgemm_gradient(inputs: _Inputs) -> Candidate:
    """The kernel alone. Each group is transposed and padded to 128 rows beforehand."""
    deep_gemm = import_deepgemm(inputs.x.device)
    if inputs.x.shape[1] % 16 or inputs.dy.shape[1] % 16:
        raise Unavailable("it needs N and K to be multiples of 16")

    def operand(rows: Tensor) -> tuple[Tensor, Tensor]:
        groups = [rows[span].T for span in inputs.spans]
        padded = (torch.nn.functional.pad(group, (0, -group.shape[1] % 128)) for group in groups)
        parts = [ragtile.quantize(group, ROWS) for group in padded]
        scales = torch.cat([part.scales.T for part in parts]).contiguous().T
        return torch.cat([part.data.flatten() for part in parts]), scales

    dy, x = operand(inputs.dy), operand(inputs.x)
    depths = [round_up(span.stop - span.start, 128) for span in inputs.spans]
    on_device = inputs.offs.new_tensor(depths)
    total = torch.zeros_like(inputs.weight, dtype=torch.float32)

    def run() -> Tensor:
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(dy, x, total, depths, on_device, total)
        return total

    fault = "in DeepGEMM 2.6.1 this kernel has a race, which its pull request 343 removes"
    return Candidate(run, tolerance=_FP8_ERROR, known_fault=fault)


class _Job(NamedTuple):
    ours: Callable[[_Inputs], Candidate]
    peer: str
    theirs: Callable[[_Inputs], Candidate]
    products: slice = slice(None)


_TORCH_STEP = "torch BF16", functools.partial(_step, linear=_torch_linear)
_JOBS = {
    "step, weights cached": _Job(_cached_step, *_TORCH_STEP),
    "step": _Job(functools.partial(_step, linear=ragtile.grouped_linear), *_TORCH_STEP),
    "weight gradient": _Job(
        functools.partial(_our_gradient, accumulate=False),
        "torch BF16",
        _torch_gradient,
        slice(2, None),
    ),
    "weight gradient, added": _Job(
        functools.partial(_our_gradient, accumulate=True),
        "DeepGEMM",
        _deepgemm_gradient,
        slice(2, None),
    ),
}
PEERS = dict.fromkeys(job.peer for job in _JOBS.values())


def _saved_share(inputs: _Inputs) -> float:
    """What the backward pass keeps of `x`, as a share of the BF16 that PyTorch keeps."""
    saved = []

    def record(tensor: Tensor) -> Tensor:
        saved.append(tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        ragtile.grouped_linear(inputs.x, inputs.weight.detach().requires_grad_(), inputs.offs)
    return sum(saved) / inputs.x.nbytes


def run(
    problems: Iterable[Problem], peers: Container[str], device: torch.device, sustained: bool
) -> Report:
    rows = []
    for problem in problems:
        torch.manual_seed(0)
        sets = [_Inputs(problem, device) for _ in range(input_sets(problem.least_bytes, device))]
        references = sets[0].references()
        for name, job in _JOBS.items():
            if job.peer in peers:
                makers: Makers[_Inputs] = {OURS: job.ours, job.peer: job.theirs}
                row = Row(problem.name, {}, problem=problem.facts, job=name)
                rows.append(race(row, makers, sets, references[job.products], sustained))
                if name == "step":
                    row.figures["saved (% of BF16)"] = 100 * _saved_share(sets[0])
    return Report("training", describe(device), rows)
