"""Checks and times the other ways into the kernels, each beside the plain call for the same job."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import ragtile
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import compare
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import input_sets
from ragtile._bench.peers import comfy, vllm_runtime
from ragtile._bench.problems.conversions import COMFY_FORMATS, Conversion, Tensors, conversions
from ragtile._bench.problems.tokens import Batch, Experts, TokensProblem, tokens_problems
from ragtile._bench.problems.weights import BLOCK_FP8
from ragtile._bench.suites import quantize

_PLAIN = "plain call"
_MOST_MASKED_TOKENS = 256  # DeepEP's low-latency mode is for decoding
_CAPACITY_STEP = 128


@dataclass(frozen=True)
class Interface:
    kind: str
    fill: Callable[[Row, Conditions], None]
    problem: str

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.problem}"


def _moe(batch: Batch) -> Candidate:
    return Candidate(batch.moe())


def _batches(problem: TokensProblem, conditions: Conditions) -> list[Batch]:
    key = problem.model, problem.format
    experts = conditions.shared(key, lambda: Experts(*key, conditions.device))
    return [Batch(experts, ids) for ids in problem.routings()[:4]]


def _reference(batch: Batch) -> list[Tensor]:
    return [batch.moe()().float()]


def _masked_moe(batch: Batch) -> Candidate:
    """The rows are as DeepEP leaves them: each expert's apart, with column-major scales in FP8."""
    experts, ids = batch.experts, batch.ids.long()
    chosen = torch.nn.functional.one_hot(ids, experts.model.experts).sum(1)
    places = (chosen.cumsum(0) - 1).gather(1, ids)
    capacity = len(ids) + -len(ids) % _CAPACITY_STEP
    plain = batch.hidden.new_zeros(experts.model.experts, capacity, experts.model.h)
    plain[ids, places] = batch.hidden[:, None]
    rows: Tensor | ragtile.Quantized = plain
    if experts.has_fp8_rows:
        q = ragtile.quantize(plain, "fp8_1x128")
        rows = ragtile.Quantized(q.data, q.scales.mT.contiguous().mT, q.format)
    operands = rows, experts.gate_up, experts.down, chosen.sum(0, dtype=torch.int32)
    return Candidate(
        functools.partial(ragtile.masked_moe, *operands, zero_tail=False),
        lambda result: (result[ids, places] * batch.weights[..., None]).sum(1),
    )


def _fill_masked(problem: TokensProblem, row: Row, conditions: Conditions) -> None:
    batches = _batches(problem, conditions)
    makers = conditions.selected({OURS: _masked_moe, _PLAIN: _moe})
    compare(row, makers, batches, _reference(batches[0]), conditions.sustained)


@contextlib.contextmanager
def _one_rank(device: torch.device) -> Iterator[None]:
    with mock.patch.dict(os.environ, vllm_runtime.OFFLINE), tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _fill_parallel(problem: TokensProblem, row: Row, conditions: Conditions) -> None:
    batches = _batches(problem, conditions)
    with _one_rank(conditions.device):
        layer = ragtile.nn.ExpertParallel(batches[0].experts.gate_up, batches[0].experts.down)

        def parallel(batch: Batch) -> Candidate:
            return Candidate(functools.partial(layer, batch.hidden, batch.ids, batch.weights))

        makers = conditions.selected({OURS: parallel, _PLAIN: _moe})
        compare(row, makers, batches, _reference(batches[0]), conditions.sustained, eager=True)


def _fill_comfy(problem: Conversion, row: Row, conditions: Conditions) -> None:
    from ragtile.integrations.comfy_kitchen import register

    conditions.shared(register, register)
    count = input_sets(problem.rows * problem.columns // 2, conditions.device)
    sets = [Tensors(problem, conditions.device) for _ in range(count)]
    makers = conditions.selected({OURS: comfy.convert, _PLAIN: quantize.ours})
    compare(row, makers, sets, [sets[0].x.float()], conditions.sustained, eager=True)


def _problems(device: torch.device) -> list[Interface]:
    """Those of ComfyUI's backend need comfy-kitchen."""
    problems = []
    for layer in tokens_problems(device):
        if layer.format in (BLOCK_FP8, "nvfp4"):
            fills = {"expert-parallel": _fill_parallel}
            if layer.tokens <= _MOST_MASKED_TOKENS:
                fills["masked"] = _fill_masked
            problems += [
                Interface(kind, functools.partial(fill, layer), layer.name)
                for kind, fill in fills.items()
            ]
    return problems + [
        Interface("comfy-kitchen", functools.partial(_fill_comfy, each), each.name)
        for each in conversions(device)
        if find_spec("comfy_kitchen") and each.format in COMFY_FORMATS and each.rows % 32 == 0
    ]


def _rows(interface: Interface, conditions: Conditions) -> list[Row]:
    torch.manual_seed(0)
    row = Row(interface.name, {}, job=interface.kind)
    interface.fill(row, conditions)
    return [row]


SUITE = Suite(problems=_problems, peers=lambda _: [_PLAIN], rows=_rows)
