"""Runs a suite's problems, and keeps what has been measured when one of them fails."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ragtile._bench.harness.compare import describe_failure
from ragtile._bench.harness.report import Report, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._functional import machine


def _is_usable(device: torch.device) -> bool:
    """After a fault in a kernel, every later CUDA call of the process fails."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return False
    return True


def run_suite(
    name: str, suite: Suite[Any], problems: Sequence[Any], conditions: Conditions
) -> Report:
    """Prints each row to stderr as it finishes."""
    conditions = dataclasses.replace(conditions, problems=problems)
    rows: list[Row] = []
    failures: list[str] = []
    summary: dict[str, float] = {}
    for number, problem in enumerate(problems, 1):
        progress = f"[{number}/{len(problems)}]"
        try:
            for row in suite.rows(problem, conditions):
                rows.append(row)
                failures += row.failures.values()
                print(progress, row.progress_line(), file=sys.stderr, flush=True)
        except Exception as error:
            failures.append(describe_failure(problem.name, error))
            print(progress, "FAILED", failures[-1], file=sys.stderr, flush=True)
            if not _is_usable(conditions.device):
                failures.append(f"the GPU faulted, so no problem after {problem.name} was run")
                break
    else:
        try:
            summary = suite.summary(rows, conditions) if rows else {}
        except Exception as error:
            failures.append(describe_failure("the summary", error))
    return Report(name, machine.describe(conditions.device), rows, summary, failures)
