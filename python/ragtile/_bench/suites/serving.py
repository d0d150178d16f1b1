"""Checks and times whole models in the real vLLM, with and without the plug-in."""

import functools
import math
import statistics
from concurrent import futures

import torch

from ragtile._bench.harness.candidate import WrongResult
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import ROUNDS, Timing, run_timers
from ragtile._bench.peers.vllm_engine import (
    Engine,
    cache_counts,
    follow,
    log_probabilities,
    peak_reserved_bytes,
    run,
)
from ragtile._bench.problems import routing
from ragtile._bench.problems.serving import Model, Workload, workloads

_STOCK = "vLLM"
_WORKING_BYTES = 4e9  # what an engine needs beside its weights and its cache
_GREATEST_GAP = 0.3  # FP8 rounding changes some routings, which gives about 0.1 over 48 layers
_GREATEST_W4A8_GAP = 0.6  # There only one engine rounds to FP8. Unrelated results give 1.1.
_PUBLISHED_HIT_RATE = 0.81  # of an LRU with a quarter of a real model's experts
_WARMING_STEPS = 32


class _Engines:
    """A model's engines, with and without the plug-in."""

    def __init__(self, model: Model, conditions: Conditions) -> None:
        self.model = model
        is_alone = model.offload is not None and model.offload.limit_bytes is not None
        plug_ins = {OURS: True} if is_alone else conditions.selected({OURS: True, _STOCK: False})
        self.by_name = {name: Engine(model, plug_in) for name, plug_in in plug_ins.items()}
        self.nbytes = len(self.by_name) * (model.weight_bytes + model.cache_bytes + _WORKING_BYTES)
        if model.offload is not None:  # The host's memory may not hold another beside it.
            self.nbytes = math.inf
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
        greatest = _GREATEST_W4A8_GAP if self.model.fp8_activations else _GREATEST_GAP
        if self.gap is not None and not self.gap <= greatest:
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


def _trace(workload: Workload, share: float) -> tuple[list[list[list[int]]], float]:
    """Also its hit rate in an LRU that holds this share of the experts."""
    config = workload.model.config
    layers, top_k = config["num_hidden_layers"], config["num_experts_per_tok"]
    experts = config.get("num_experts") or config["num_local_experts"]
    if workload.phase == "local":
        quarter = layers * experts // 4
        trace = routing.trace_with_hit_rate(layers, experts, top_k, quarter, _PUBLISHED_HIT_RATE)
    else:
        trace = routing.trace_of(layers, experts, top_k, locality=0)
    return trace.tolist(), routing.lru_hit_rate(trace, int(share * layers * experts))


def _offloaded_rows(workload: Workload, engines: _Engines, sustained: bool) -> list[Row]:
    """Decoding follows a synthetic routing, and prefill that of the random weights."""
    offload, ours = workload.model.offload, engines.by_name[OURS]
    assert offload is not None
    figures, is_forced = {}, workload.phase != "prefill"
    if is_forced:
        trace, figures["LRU hit rate"] = _trace(workload, offload.pool_bytes / offload.expert_bytes)
        for engine in engines.by_name.values():
            engine.call(follow, trace, _WARMING_STEPS)
    before = ours.call(cache_counts)
    rows = _timed_rows(workload, engines, sustained)
    hits, misses = (ours.call(cache_counts)[name] - before[name] for name in ("hits", "misses"))
    for name, engine in engines.by_name.items():
        if is_forced and engine.call(follow, trace) <= _WARMING_STEPS:
            raise WrongResult(f"{name} did not follow the forced routing")
        figures[f"{name} peak reserved (GB)"] = engine.call(peak_reserved_bytes) / 1e9
    rows[0].figures |= {"ragtile hit rate": hits / (hits + misses)} | figures
    rows[0].problem |= {"pool bytes": offload.pool_bytes, "synthetic routing": is_forced}
    return rows


def _rows(workload: Workload, conditions: Conditions) -> list[Row]:
    engines = conditions.shared(_Fleet, lambda: _Fleet(conditions)).engines(workload.model)
    engines.check()
    measure = _timed_rows if workload.model.offload is None else _offloaded_rows
    rows = measure(workload, engines, conditions.sustained)
    if engines.has_reported:
        return rows
    engines.has_reported = True
    return [engines.start_up_row(), *rows]


SUITE = Suite(problems=workloads, peers=lambda _: [_STOCK], rows=_rows, needs_package="vllm")
