"""Checks and times whole models in the real vLLM, with and without the plug-in."""

import functools
import statistics
from concurrent import futures

import torch

from ragtile._bench.harness.candidate import WrongResult
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import ROUNDS, Timing, run_timers
from ragtile._bench.peers.vllm_engine import Engine, log_probabilities, run
from ragtile._bench.problems.serving import Model, Workload, workloads

_STOCK = "vLLM"
_WORKING_BYTES = 4e9  # what an engine needs beside its weights and its cache
_GREATEST_GAP = 0.3  # FP8 rounding changes some routings, which gives about 0.1 over 48 layers


class _Engines:
    """A model's engines, with and without the plug-in."""

    def __init__(self, model: Model, conditions: Conditions) -> None:
        self.model = model
        self.by_name = {
            name: Engine(model, plug_in)
            for name, plug_in in conditions.selected({OURS: True, _STOCK: False}).items()
        }
        self.nbytes = len(self.by_name) * (model.weight_bytes + model.cache_bytes + _WORKING_BYTES)
        self.has_reported = False

    @functools.cached_property
    def gap(self) -> float | None:
        """The mean gap between the two engines' log-probabilities."""
        prompt = self.model.prompts(1, 256)[0]
        ours, *stock = (engine.call(log_probabilities, prompt) for engine in self.by_name.values())
        if not stock:
            return None
        return statistics.fmean(abs(a - b) for a, b in zip(ours, stock[0], strict=True))

    def check(self) -> None:
        if (experts := self.by_name[OURS].start_up.result().experts) != {"RagtileExperts"}:
            raise WrongResult(f"the plug-in did not take the experts, which run on {experts}")
        if self.gap is not None and not self.gap <= _GREATEST_GAP:
            raise WrongResult(f"the log-probabilities are {self.gap:.2f} from {_STOCK}'s")

    def start_up_row(self) -> Row:
        row = Row(f"{self.model.name}-start-up", {})
        for name, engine in self.by_name.items():
            start_up = engine.start_up.result()
            row.figures[f"{name} start-up (s)"] = start_up.seconds
            row.figures[f"{name} allocated (GB)"] = start_up.allocated_bytes / 1e9
            row.figures[f"{name} reserved (GB)"] = start_up.reserved_bytes / 1e9
            row.problem[f"{name} experts"] = sorted(start_up.experts)
        if self.gap is not None:
            row.figures["log-probability gap"] = self.gap
        return row


class _Fleet:
    """Starting takes longer than measuring, so all the engines that fit start at the same time."""

    def __init__(self, conditions: Conditions) -> None:
        self._device, self._workloads = conditions.device, conditions.problems
        models = dict.fromkeys(workload.model for workload in conditions.problems)
        self._waiting = [_Engines(model, conditions) for model in models]
        self._running: dict[Model, _Engines] = {}

    def engines(self, model: Model) -> _Engines:
        if model not in self._running:
            with futures.ThreadPoolExecutor() as threads:
                for _, engine in self._each_running():
                    threads.submit(engine.stop)
            self._start_next()
        return self._running[model]

    def _each_running(self) -> list[tuple[Model, Engine]]:
        return [
            (m, engine) for m, both in self._running.items() for engine in both.by_name.values()
        ]

    def _start_next(self) -> None:
        device, problems = self._device, self._workloads
        on_gpu = device.type == "cuda"
        room = 0.95 * torch.cuda.get_device_properties(device).total_memory if on_gpu else 0
        self._running = {}
        while self._waiting and (not self._running or self._waiting[0].nbytes <= room):
            engines = self._waiting.pop(0)
            self._running[engines.model] = engines
            room -= engines.nbytes
        for model, engine in self._each_running():
            engine.start(device, [workload for workload in problems if workload.model == model])
        # An engine that is still starting would disturb the times of the others.
        futures.wait([engine.start_up for _, engine in self._each_running()])


def _timed_rows(workload: Workload, engines: _Engines, sustained: bool) -> list[Row]:
    graphs: dict[str, list[float]] = {}

    def seconds(name: str) -> float:
        result = engines.by_name[name].call(run, workload)
        if result.graph is not None:
            graphs.setdefault(name, []).append(result.graph)
        return result.whole

    def row(job: str, times: dict[str, Timing]) -> Row:
        facts = {"requests": workload.requests, "prompt length": workload.length}
        return Row(f"{job}-{workload.requests}", times, problem=facts, job=job)

    job = f"{workload.model.name}-{workload.phase}"
    timers = {name: functools.partial(seconds, name) for name in engines.by_name}
    whole = row(job, run_timers(timers, sustained))
    tokens = workload.requests * (workload.length if workload.phase == "prefill" else 1)
    whole.figures["ragtile (tokens/s)"] = tokens / whole.microseconds[OURS].median * 1e6
    if OURS not in graphs:
        return [whole]
    times = {name: Timing.of(samples[-ROUNDS:]) for name, samples in graphs.items()}
    return [whole, row(f"{job}-graph", times)]


def _rows(workload: Workload, conditions: Conditions) -> list[Row]:
    engines = conditions.shared(_Fleet, lambda: _Fleet(conditions)).engines(workload.model)
    engines.check()
    rows = _timed_rows(workload, engines, conditions.sustained)
    if engines.has_reported:
        return rows
    engines.has_reported = True
    return [engines.start_up_row(), *rows]


SUITE = Suite(problems=workloads, peers=lambda _: [_STOCK], rows=_rows, needs_package="vllm")
