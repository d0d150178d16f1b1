"""Checks and times the expert layer at every batch size, beside vLLM's."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ragtile._bench.harness import plots
from ragtile._bench.harness.candidate import Candidate, Unavailable
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import HOST_TIME, OURS, Row, times_floor
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import host_microseconds
from ragtile._bench.peers import vllm_layer
from ragtile._bench.problems.tokens import (
    MXFP4_BY_FP8,
    SMALL,
    Batch,
    Experts,
    TokensProblem,
    tokens_problems,
)
from ragtile._bench.problems.weights import BF16, BLOCK_FP8

# An amax that rounds the other way changes a block's scale, and with it how every FP8 code of the
# second product's input is rounded. That alone moves a row by about 4%.
_FP8_ERROR = 0.08
_BF16_ERROR = 0.02
# Its peers round in different ways, so the reference rounds neither operand to FP8.
_W4A8_ERROR = 0.15

# The summary averages over these.
_KINDS = {BLOCK_FP8: "FP8", MXFP4_BY_FP8: "MXFP4 by FP8", BF16: "BF16"}
_KINDS |= dict.fromkeys(("mxfp4", "nvfp4"), "4-bit")

_Call = Callable[[], Tensor]


def _moe_in_bf16(batch: Batch) -> _Call:
    if not batch.experts.is_w4a8:
        raise Unavailable("it is timed only beside FP8 with a scale for each token")
    return batch.moe(activation_format=None)


def _candidate(make_call: Callable[[Batch], _Call], batch: Batch) -> Candidate:
    tolerance = _FP8_ERROR if batch.experts.has_fp8_rows else _BF16_ERROR
    tolerance = _W4A8_ERROR if batch.experts.is_w4a8 else tolerance
    h = batch.experts.model.h  # vLLM may pad it
    return Candidate(make_call(batch), lambda result: result[:, :h], tolerance)


_PEERS: dict[str, Callable[[Batch], _Call]] = {
    "vLLM/Triton": vllm_layer.triton,
    "vLLM/Triton with H200 tiles": vllm_layer.triton_with_h200_tiles,
    "vLLM/Marlin": vllm_layer.marlin,
    "vLLM/Humming": vllm_layer.humming,
    "vLLM/Humming with FP8 activations": vllm_layer.humming_with_fp8_activations,
    "vLLM/matmul_ogs": vllm_layer.matmul_ogs,
    "ragtile with BF16 activations": _moe_in_bf16,
}
_MAKERS: Makers[Batch] = {
    name: functools.partial(_candidate, make_call)
    for name, make_call in {OURS: Batch.moe, **_PEERS}.items()
}


def _job(problem: TokensProblem) -> str:
    tokens = "1-4" if problem.tokens <= 4 else "16-64" if problem.tokens <= 64 else "256+"
    return f"{_KINDS.get(problem.format, problem.format)}, {tokens} tokens"


def _rows(problem: TokensProblem, conditions: Conditions) -> list[Row]:
    torch.manual_seed(0)
    key = (problem.model, problem.format)
    experts = conditions.shared(key, lambda: Experts(*key, conditions.device))
    torch.manual_seed(1)  # With the weights' seed, the tokens would be copies of their rows.
    batches = [Batch(experts, ids) for ids in problem.routings()]
    least_bytes = sum(batch.least_bytes for batch in batches) // len(batches)
    floor = conditions.ceilings.floor_microseconds(problem.flops, least_bytes)
    row = Row(problem.name, {}, problem=problem.facts, job=_job(problem))
    makers = conditions.selected(_MAKERS)
    compare(row, makers, batches, [batches[0].reference()], conditions.sustained)
    row.add_floor(floor)
    row.figures["live experts"] = statistics.fmean(batch.live_experts for batch in batches)
    return [row]


def _summary(rows: Sequence[Row], conditions: Conditions) -> dict[str, float]:
    summary = conditions.ceilings.summary() | times_floor(rows)
    if conditions.device.type == "cuda":
        ids = TokensProblem(SMALL, BLOCK_FP8, 1).routings()[0]
        batch = Batch(Experts(SMALL, BLOCK_FP8, conditions.device), ids)
        summary[HOST_TIME] = host_microseconds(batch.moe())
    return summary


SUITE = Suite(
    problems=tokens_problems,
    peers=lambda _: _PEERS,
    rows=_rows,
    summary=_summary,
    draw=functools.partial(plots.times_by_size, size="tokens", down="format", across="model"),
)
