"""Times rival ways of doing one job, under the same conditions."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

# One call for each input set.
Calls = Sequence[Callable[[], object]]
# Runs a burst of calls, and returns the seconds for one.
Timer = Callable[[], float]

ROUNDS = 7
BURST_SECONDS = 0.008
REST_SECONDS = 0.02
WARM_UP_SECONDS = 2.0
MOST_CALLS = 1000


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call, over the rounds."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        return cls(statistics.median(seconds) * 1e6, min(seconds) * 1e6, max(seconds) * 1e6)


def input_sets(touched_bytes: int, device: torch.device) -> int:
    """How many sets it takes for each to have left the GPU's cache before its next turn."""
    if device.type != "cuda":
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return math.ceil(2 * cache_bytes / touched_bytes)


def _run(calls: Calls, count: int) -> None:
    # A result is kept until its set's next turn, or the cache would absorb the writes.
    results: list[object] = [None] * len(calls)
    for turn in range(count):
        results[turn % len(calls)] = None
        results[turn % len(calls)] = calls[turn % len(calls)]()


def _cpu_timer(calls: Calls, count: int) -> Timer:
    def seconds_per_call() -> float:
        start = time.perf_counter()
        _run(calls, count)
        return (time.perf_counter() - start) / count

    return seconds_per_call


def _gpu_timer(calls: Calls, count: int) -> Timer:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _run(calls, count)
    graph.replay()  # the first replay uploads the graph
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds_per_call() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / count

    return seconds_per_call


def _eager_gpu_timer(calls: Calls, count: int) -> Timer:
    def burst() -> None:
        _run(calls, count)
        torch.cuda.synchronize()

    seconds = _cpu_timer([burst], 1)
    return lambda: seconds() / count


def burst_timer(calls: Calls, device: torch.device, eager: bool = False) -> Timer:
    """A GPU's calls are captured in a graph, unless `eager` lets the host's time count."""
    on_gpu = _eager_gpu_timer if eager else _gpu_timer
    make_timer = on_gpu if device.type == "cuda" else _cpu_timer
    _run(calls, len(calls))
    estimate = make_timer(calls, len(calls))()
    cycles = int(min(BURST_SECONDS / estimate, MOST_CALLS)) // len(calls)
    return make_timer(calls, max(cycles, 1) * len(calls))


def measure(
    candidates: Mapping[str, Calls], device: torch.device, sustained: bool = False
) -> dict[str, Timing]:
    timers = {name: burst_timer(calls, device) for name, calls in candidates.items()}
    return run_timers(timers, sustained)


def run_timers(timers: Mapping[str, Timer], sustained: bool = False) -> dict[str, Timing]:
    """Short bursts in alternating order, or each candidate after seconds of its own load."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    if sustained:
        for name, timer in timers.items():
            deadline = time.perf_counter() + WARM_UP_SECONDS
            while time.perf_counter() < deadline:
                timer()
            samples[name] = [statistics.mean(timer() for _ in range(8)) for _ in range(ROUNDS)]
    else:
        order = list(timers)
        for _ in range(ROUNDS):
            for name in order:
                time.sleep(REST_SECONDS)
                samples[name].append(timers[name]())
            order.reverse()
    return {name: Timing.of(seconds) for name, seconds in samples.items()}


def host_microseconds(call: Callable[[], object]) -> float:
    """What an eager GPU call costs its caller. Batches are too short to fill the launch queue."""
    batch = 200
    samples = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        samples.append(_cpu_timer([call], batch)())
    return statistics.median(samples) * 1e6
