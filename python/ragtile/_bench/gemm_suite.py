"""Checks and times the grouped GEMM beside its peers."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping

import torch

import ragtile
from ragtile._bench import deepgemm_peers, torch_peers
from ragtile._bench.candidate import PROMISED_ERROR, Candidate, Unavailable
from ragtile._bench.ceilings import measure_ceilings
from ragtile._bench.problems import Operands, Problem
from ragtile._bench.report import OURS, Report, Row
from ragtile._bench.timing import Calls, host_microseconds, input_sets, measure
from ragtile._machine import describe

# Candidates named "peer/variant" are reported as the peer's fastest variant.
Makers = Mapping[str, Callable[[Operands], Candidate]]


def ours(operands: Operands) -> Candidate:
    return Candidate(lambda: ragtile.grouped_gemm(operands.a, operands.b, operands.offs))


DEEPGEMM: Makers = {
    "DeepGEMM/128": functools.partial(deepgemm_peers.contiguous, multiple=128),
    "DeepGEMM/64": functools.partial(deepgemm_peers.contiguous, multiple=64),
    "DeepGEMM/masked": deepgemm_peers.masked,
}
GPU_MAKERS: Makers = {
    OURS: ours,
    **DEEPGEMM,
    "pad + DeepGEMM": deepgemm_peers.pad_then_contiguous,
    "torch FP8": torch_peers.grouped_fp8,
    "torch BF16": torch_peers.grouped_bf16,
}
CPU_MAKERS: Makers = {
    OURS: ours,
    "torch FP32": torch_peers.matmul_fp32,
    "dequantize + torch FP32": torch_peers.dequantize_then_matmul,
}


def compare(problem: Problem, makers: Makers, device: torch.device, sustained: bool = False) -> Row:
    """`makers` starts with ours."""
    torch.manual_seed(0)
    sets = [Operands(problem, device) for _ in range(input_sets(problem.least_bytes, device))]
    reference = sets[0].reference()
    shape = {"m": problem.m, "n": problem.n, "k": problem.k, "groups": len(problem.sizes)}
    row = Row(problem.name, {}, problem={"suite": problem.suite, **shape})

    calls: dict[str, Calls] = {}
    for name, make in makers.items():
        peer = name.split("/")[0]
        try:
            candidates = [make(operands) for operands in sets]
        except Unavailable as reason:
            row.unavailable.setdefault(peer, str(reason))
            continue
        result = candidates[0].checked_result(f"{name} on {problem.name}", reference)
        if name == OURS:
            our_result = result
        elif candidates[0].tolerance == PROMISED_ERROR and result.dtype == our_result.dtype:
            row.same_bits[peer] = row.same_bits.get(peer, True) and torch.equal(result, our_result)
        calls[name] = [candidate.run for candidate in candidates]

    for name, timing in measure(calls, device, sustained).items():
        peer = name.split("/")[0]
        row.unavailable.pop(peer, None)
        if timing.median <= row.microseconds.get(peer, timing).median:
            row.microseconds[peer] = timing
    return row


def run(
    suite: str, problems: Iterable[Problem], makers: Makers, device: torch.device, sustained: bool
) -> Report:
    ceilings = measure_ceilings(device)
    rows = []
    for problem in problems:
        row = compare(problem, makers, device, sustained)
        floor = ceilings.floor_microseconds(problem.flops, problem.least_bytes)
        row.figures |= {"floor (us)": floor, "x floor": row.microseconds[OURS].median / floor}
        rows.append(row)

    summary = {
        "ceiling, reading memory (GB/s)": ceilings.read_bytes_per_second / 1e9,
        "ceiling, dense matmul (GFLOP/s)": ceilings.flops / 1e9,
        "x floor, geometric mean": statistics.geometric_mean(r.figures["x floor"] for r in rows),
    }
    if device.type == "cuda":
        small = Operands(Problem("", "", 256, 256, [8] * 8), device)
        summary["host time of an eager call (us)"] = host_microseconds(ours(small).run)
    return Report(suite, describe(device), rows, summary)
