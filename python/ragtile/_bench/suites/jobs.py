"""Checks and times whole jobs in transformers, beside the same jobs in BF16 without ragtile."""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import torch

from ragtile._bench.harness.candidate import WrongResult, row_errors
from ragtile._bench.harness.compare import peak_bytes
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import run_timers
from ragtile._bench.problems.jobs import Job, jobs

_STOCK = "transformers"
# For a typical token's logits. Four bits give up to 0.15 on these models, and another model 1.4.
_GREATEST_ERROR = 0.5


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    _result = call()  # Freeing a model, or deleting its files, is no part of the job.
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


@torch.no_grad()
def _checked_error(ours: Any, stock: Any, tokens: torch.Tensor) -> float:
    error = float(row_errors(ours(tokens).logits.float(), stock(tokens).logits.float()).median())
    if not error <= _GREATEST_ERROR:
        raise WrongResult(f"a typical token's logits are {error:.0%} from {_STOCK}'s")
    return error


def _warmed(
    make: Callable[[], Callable[[], object]], device: torch.device
) -> tuple[Callable[[], object], int | None]:
    """Also its peak on a GPU, with the model and the optimizer that it holds."""
    gc.collect()
    before = torch.cuda.memory_allocated(device) if device.type == "cuda" else None
    call = make()
    call()
    if before is None:
        return call, None
    gc.collect()
    held = torch.cuda.memory_allocated(device) - before
    return call, held + peak_bytes(call)


def _rows(job: Job, conditions: Conditions) -> list[Row]:
    from ragtile._bench.peers.transformers_jobs import Files, loader, work

    torch.manual_seed(0)
    device = conditions.device
    files = conditions.shared(job.model, lambda: Files(job.model, device))
    row = Row(job.name, {}, job=job.kind)
    row.figures["error of the logits"] = _checked_error(
        loader(job, files, with_ragtile=True)(), files.stock(), files.tokens(2, 16)
    )
    sides = {OURS: True} if job.kind == "convert" else {OURS: True, _STOCK: False}
    timers = {}
    for name, with_ragtile in conditions.selected(sides).items():
        make = functools.partial(work, job, files, loader(job, files, with_ragtile))
        call, peak = _warmed(make, device)
        timers[name] = functools.partial(_seconds, call, device)
        if peak is not None:
            row.figures[f"{name} peak (GB)"] = peak / 1e9
    row.microseconds = run_timers(timers, conditions.sustained)
    if job.kind == "convert":
        size = sum(path.stat().st_size for path in files.original.iterdir())
        row.figures["taken in (GB/s)"] = size / row.microseconds[OURS].median / 1e3
    return [row]


SUITE = Suite(problems=jobs, peers=lambda _: [_STOCK], rows=_rows, needs_package="peft")
