"""Checks rival ways of doing one job, and then times them."""

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from ragtile._bench.harness.candidate import (
    PROMISED_ERROR,
    Candidate,
    Unavailable,
    WrongResult,
    row_errors,
)
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.timing import Calls, Timer, burst_timer, run_timers

_Inputs = TypeVar("_Inputs")

# Candidates named "peer/variant" are reported as the peer's fastest variant.
Makers = Mapping[str, Callable[[_Inputs], Candidate]]


def peak_bytes(call: Callable[[], object]) -> int:
    gc.collect()  # or what a peer's tuner left behind may be freed during the call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _peer(name: str) -> str:
    return name.split("/")[0]


@contextlib.contextmanager
def _isolated(row: Row, name: str) -> Iterator[None]:
    """Records why a peer gives no time, so that the other candidates still give theirs."""
    try:
        yield
    except Unavailable as reason:
        row.unavailable.setdefault(_peer(name), str(reason))
    except Exception as error:
        if name == OURS:
            raise
        row.failures[name] = describe_failure(f"{name} on {row.title}", error)


def describe_failure(subject: str, error: Exception) -> str:
    """One line for the report. An unforeseen error's traceback goes to stderr."""
    if isinstance(error, WrongResult):
        return str(error)
    if not isinstance(error, torch.OutOfMemoryError):
        traceback.print_exception(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{subject}: {type(error).__name__}: {first_line}"


def _check(
    row: Row, name: str, candidate: Candidate, references: Sequence[torch.Tensor]
) -> torch.Tensor | None:
    """Returns the first result, or None if it is wrong for a known reason."""
    try:
        return candidate.checked_results(f"{name} on {row.title}", references)[0]
    except WrongResult as error:
        if not candidate.known_fault:
            raise
        row.faults[_peer(name)] = f"{error}; {candidate.known_fault}"
        return None


def _checked_calls(
    row: Row, makers: Makers[_Inputs], sets: Sequence[_Inputs], references: Sequence[torch.Tensor]
) -> dict[str, Calls]:
    calls: dict[str, Calls] = {}
    for name, make in makers.items():
        with _isolated(row, name):
            candidates = [make(inputs) for inputs in sets]
            result = _check(row, name, candidates[0], references)
            calls[name] = [candidate.run for candidate in candidates]
            if references[0].is_cuda and (saved_bytes := candidates[0].saved_bytes):
                row.figures[f"{_peer(name)} saved (MB)"] = saved_bytes() / 1e6
            if result is None:
                continue
            if name == OURS:
                ours = result
                continue
            peer = _peer(name)
            difference = float(row_errors(result.float(), ours.float()).max())
            row.differences[peer] = max(difference, row.differences.get(peer, 0))
            if candidates[0].tolerance == PROMISED_ERROR and result.dtype == ours.dtype:
                row.same_bits[peer] = row.same_bits.get(peer, True) and torch.equal(result, ours)
    return calls


def compare(
    row: Row,
    makers: Makers[_Inputs],
    sets: Sequence[_Inputs],
    references: Sequence[torch.Tensor],
    sustained: bool,
    *,
    eager: bool = False,
) -> Row:
    """Fills `row`. Ours is the first of `makers`, and `references` belong to the first set."""
    device = references[0].device
    # Every candidate runs before any graph is captured, since a peer may then move its workspace.
    calls = _checked_calls(row, makers, sets, references)
    timers: dict[str, Timer] = {}
    for name in calls:
        with _isolated(row, name):
            timers[name] = burst_timer(calls[name], device, eager)

    timings = run_timers(timers)
    fastest: dict[str, str] = {}
    for name in timers:
        peer = _peer(name)
        row.unavailable.pop(peer, None)
        fastest[peer] = min(name, fastest.get(peer, name), key=lambda key: timings[key].median)
    row.variants = {name: timing for name, timing in timings.items() if name != _peer(name)}
    if device.type == "cuda":
        row.allocated_bytes = {peer: peak_bytes(calls[name][0]) for peer, name in fastest.items()}
    if sustained:
        timings = run_timers({name: timers[name] for name in fastest.values()}, sustained)
    row.microseconds = {peer: timings[name] for peer, name in fastest.items()}
    return row
