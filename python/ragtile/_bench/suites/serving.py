"""Checks and times whole models in the real vLLM, with and without the plug-in."""

import functools
import statistics

from ragtile._bench.harness.candidate import WrongResult
from ragtile._bench.harness.report import OURS, Row
from ragtile._bench.harness.suite import Conditions, Suite
from ragtile._bench.harness.timing import run_timers
from ragtile._bench.peers.vllm_engine import Engine, log_probabilities, seconds_to_generate
from ragtile._bench.problems.serving import Model, Workload, workloads

_STOCK = "vLLM"
_FIRST_STEPS = 4
_TIMED_STEPS = 32
_GREATEST_GAP = 0.3  # FP8 rounding changes some routings, which gives about 0.1 over 48 layers


class _Engines:
    """A model's engines, which start at the same time."""

    def __init__(self, model: Model, conditions: Conditions) -> None:
        self.model = model
        self.by_name = {
            name: Engine(model, conditions.device, plug_in)
            for name, plug_in in conditions.selected({OURS: True, _STOCK: False}).items()
        }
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


def _seconds(engine: Engine, workload: Workload) -> float:
    """For all the prompts of a prefill, or for one step of decoding."""
    prompts = workload.model.prompts(workload.requests, workload.length)
    if workload.phase == "prefill":
        return engine.call(seconds_to_generate, prompts, 1)
    short = engine.call(seconds_to_generate, prompts, _FIRST_STEPS)
    long = engine.call(seconds_to_generate, prompts, _FIRST_STEPS + _TIMED_STEPS)
    return (long - short) / _TIMED_STEPS


def _rows(workload: Workload, conditions: Conditions) -> list[Row]:
    engines = conditions.shared(workload.model, lambda: _Engines(workload.model, conditions))
    engines.check()
    timers = {
        name: functools.partial(_seconds, engine, workload)
        for name, engine in engines.by_name.items()
    }
    for timer in timers.values():
        timer()  # the first run may compile kernels
    times = run_timers(timers, conditions.sustained)
    facts = {"requests": workload.requests, "prompt length": workload.length}
    row = Row(workload.name, times, problem=facts, job=f"{workload.model.name}-{workload.phase}")
    tokens = workload.requests * (workload.length if workload.phase == "prefill" else 1)
    row.figures["ragtile (tokens/s)"] = tokens / times[OURS].median * 1e6
    if engines.has_reported:
        return [row]
    engines.has_reported = True
    return [engines.start_up_row(), row]


SUITE = Suite(problems=workloads, peers=lambda _: [_STOCK], rows=_rows, needs_package="vllm")
