"""Checks and times the grouped GEMM beside its peers."""

import functools
import statistics
from collections.abc import Iterable

import torch

from ragtile._bench import deepgemm_peers, our_candidates, race, torch_peers
from ragtile._bench.ceilings import measure_ceilings
from ragtile._bench.problems import Operands, Problem, edges, paper_sweep, unseen, workloads
from ragtile._bench.report import MEMORY_SAVED, OURS, Report, Row
from ragtile._bench.timing import host_microseconds, input_sets
from ragtile._machine import describe

Makers = race.Makers[Operands]

DEEPGEMM: Makers = {
    "DeepGEMM/128": functools.partial(deepgemm_peers.contiguous, multiple=128),
    "DeepGEMM/64": functools.partial(deepgemm_peers.contiguous, multiple=64),
    "DeepGEMM/masked": deepgemm_peers.masked,
}
PAD_OURS: Makers = {"pad + ragtile": our_candidates.after_padding}
PAD_DEEPGEMM: Makers = {"pad + DeepGEMM": deepgemm_peers.pad_then_contiguous}
TORCH_GPU: Makers = {"torch FP8": torch_peers.grouped_fp8, "torch BF16": torch_peers.grouped_bf16}
TORCH_CPU: Makers = {
    "torch FP32": torch_peers.matmul_fp32,
    "dequantize + torch FP32": torch_peers.dequantize_then_matmul,
}
OUR_EDGES: Makers = {
    "spare rows": our_candidates.with_spare_rows,
    "foreign rows": our_candidates.with_foreign_rows,
}


def contents(suite: str, device: torch.device) -> tuple[list[Problem], Makers]:
    """A suite's problems, and what ragtile is compared with."""
    if suite == "paper":
        return paper_sweep(device), {**PAD_OURS, **PAD_DEEPGEMM}
    if suite == "unseen":
        return unseen(), {**DEEPGEMM, **PAD_DEEPGEMM}
    if suite == "edges":
        return edges(), {**OUR_EDGES, **PAD_OURS, **DEEPGEMM, **PAD_DEEPGEMM}
    on_gpu = {**DEEPGEMM, **PAD_DEEPGEMM, **TORCH_GPU}
    return workloads(device), on_gpu if device.type == "cuda" else TORCH_CPU


def compare(problem: Problem, makers: Makers, device: torch.device, sustained: bool = False) -> Row:
    torch.manual_seed(0)
    sets = [Operands(problem, device) for _ in range(input_sets(problem.least_bytes, device))]
    row = Row(problem.name, {}, problem=problem.facts)
    everyone = {OURS: our_candidates.plain, **makers}
    return race.race(row, everyone, sets, [sets[0].reference()], sustained)


def run(
    suite: str, problems: Iterable[Problem], makers: Makers, device: torch.device, sustained: bool
) -> Report:
    ceilings = measure_ceilings(device)
    rows = []
    for problem in problems:
        row = compare(problem, makers, device, sustained)
        floor = ceilings.floor_microseconds(problem.flops, problem.least_bytes)
        row.figures |= {"floor (us)": floor, "x floor": row.microseconds[OURS].median / floor}
        if suite == "paper" and "pad + ragtile" in row.allocated_bytes:
            saved = row.allocated_bytes["pad + ragtile"] - row.allocated_bytes[OURS]
            row.figures[MEMORY_SAVED] = saved / 1e6
        rows.append(row)

    summary = {
        "ceiling, reading memory (GB/s)": ceilings.read_bytes_per_second / 1e9,
        "ceiling, dense matmul (GFLOP/s)": ceilings.flops / 1e9,
        "x floor, geometric mean": statistics.geometric_mean(r.figures["x floor"] for r in rows),
    }
    if device.type == "cuda":
        small = Operands(Problem("", "", 256, 256, [8] * 8), device)
        summary["host time of an eager call (us)"] = host_microseconds(
            our_candidates.plain(small).run
        )
    return Report(suite, describe(device), rows, summary)
