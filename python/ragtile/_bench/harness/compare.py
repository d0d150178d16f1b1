"""Checks rival ways of doing one job, and then times them."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

from ragtile._bench.harness.candidate import PROMISED_ERROR, Candidate, Unavailable, WrongResult
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.timing import Calls, measure

_Inputs = TypeVar("_Inputs")

# Candidates named "peer/variant" are reported as the peer's fastest variant.
Makers = Mapping[str, Callable[[_Inputs], Candidate]]


def _peak_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def compare(
    row: Row,
    makers: Makers[_Inputs],
    sets: Sequence[_Inputs],
    references: Sequence[torch.Tensor],
    sustained: bool,
) -> Row:
    """Fills `row`. Ours is the first of `makers`, and `references` belong to the first set."""
    device = references[0].device
    calls: dict[str, Calls] = {}
    for name, make in makers.items():
        peer = name.split("/")[0]
        try:
            candidates = [make(inputs) for inputs in sets]
        except Unavailable as reason:
            row.unavailable.setdefault(peer, str(reason))
            continue
        calls[name] = [candidate.run for candidate in candidates]
        try:
            result = candidates[0].checked_results(f"{name} on {row.title}", references)[0]
        except WrongResult as error:
            if not candidates[0].known_fault:
                raise
            row.faults[peer] = f"{error}; {candidates[0].known_fault}"
            continue
        if name == OURS:
            our_result = result
        elif candidates[0].tolerance == PROMISED_ERROR and result.dtype == our_result.dtype:
            row.same_bits[peer] = row.same_bits.get(peer, True) and torch.equal(result, our_result)

    timings = measure(calls, device)
    fastest: dict[str, str] = {}
    for name in calls:
        peer = name.split("/")[0]
        row.unavailable.pop(peer, None)
        fastest[peer] = min(name, fastest.get(peer, name), key=lambda key: timings[key].median)
    if device.type == "cuda":
        row.allocated_bytes = {peer: _peak_bytes(calls[name][0]) for peer, name in fastest.items()}
    if sustained:
        timings = measure({name: calls[name] for name in fastest.values()}, device, sustained)
    row.microseconds = {peer: timings[name] for peer, name in fastest.items()}
    return row
