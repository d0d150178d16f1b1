"""Checks and times the grouped GEMM beside its peers."""

import functools
from collections.abc import Sequence

import torch

from ragtile._bench.harness import plots
from ragtile._bench.harness.compare import Makers, compare
from ragtile._bench.harness.report import HOST_TIME, MEMORY_SAVED, OURS, Row, times_floor
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import host_microseconds, input_sets
from ragtile._bench.peers import deepgemm, ours, pytorch
from ragtile._bench.problems.grouped import Operands, Problem, edges, paper_sweep, unseen, workloads

_DEEPGEMM: Makers[Operands] = {
    "DeepGEMM/128": functools.partial(deepgemm.contiguous, multiple=128),
    "DeepGEMM/64": functools.partial(deepgemm.contiguous, multiple=64),
    "DeepGEMM/masked": deepgemm.masked,
    "pad + DeepGEMM": deepgemm.pad_then_contiguous,
}
_OUR_VARIANTS: Makers[Operands] = {
    "spare rows": ours.with_spare_rows,
    "foreign rows": ours.with_foreign_rows,
    "pad + ragtile": ours.after_padding,
}
_TORCH_GPU: Makers[Operands] = {
    "torch FP8": pytorch.grouped_fp8,
    "torch BF16": pytorch.grouped_bf16,
}
_TORCH_CPU: Makers[Operands] = {
    "torch BF16": pytorch.grouped_bf16,
    "torch FP32": pytorch.matmul_fp32,
    "dequantize + torch FP32": pytorch.dequantize_then_matmul,
}
_MAKERS = {OURS: ours.plain, **_OUR_VARIANTS, **_DEEPGEMM, **_TORCH_GPU, **_TORCH_CPU}


def _rows(problem: Problem, conditions: Conditions) -> list[Row]:
    floor = conditions.ceilings.floor_microseconds(problem.flops, problem.least_bytes)
    torch.manual_seed(0)
    count = input_sets(problem.least_bytes, conditions.device)
    sets = [Operands(problem, conditions.device) for _ in range(count)]
    row = Row(problem.name, {}, problem=problem.facts)
    compare(row, conditions.selected(_MAKERS), sets, [sets[0].reference()], conditions.sustained)
    row.add_floor(floor)
    return [row]


def _summary(rows: Sequence[Row], conditions: Conditions) -> dict[str, float]:
    summary = conditions.ceilings.summary() | times_floor(rows)
    if conditions.device.type == "cuda":
        small = Operands(Problem("", "", 256, 256, [8] * 8), conditions.device)
        summary[HOST_TIME] = host_microseconds(ours.plain(small).run)
    return summary


def _rows_with_memory_saved(problem: Problem, conditions: Conditions) -> list[Row]:
    (row,) = _rows(problem, conditions)
    if padded := row.allocated_bytes.get("pad + ragtile"):
        row.figures[MEMORY_SAVED] = (padded - row.allocated_bytes[OURS]) / 1e6
    return [row]


SUITE = Suite(
    problems=workloads,
    peers=lambda device: [*_DEEPGEMM, *_TORCH_GPU] if device.type == "cuda" else _TORCH_CPU,
    rows=_rows,
    summary=_summary,
)
PAPER = Suite(
    problems=paper_sweep,
    peers=lambda _: ["pad + ragtile", "pad + DeepGEMM"],
    rows=_rows_with_memory_saved,
    summary=_summary,
    draw=plots.speed_ups_by_group_size,
)
UNSEEN = Suite(
    problems=lambda _: unseen(),
    peers=lambda _: _DEEPGEMM,
    rows=_rows,
    summary=_summary,
    needs_gpu=True,
)
EDGES = Suite(
    problems=lambda _: edges(),
    peers=lambda _: [*_OUR_VARIANTS, *_DEEPGEMM],
    rows=_rows,
    summary=_summary,
    needs_gpu=True,
)
