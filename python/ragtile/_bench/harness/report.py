"""A benchmark's results, as data and as a table."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.console import Group
from rich.markup import escape
from rich.table import Table

from ragtile._bench.harness.timing import Timing

OURS = "ragtile"
FLOOR = "floor (us)"
TIMES_FLOOR = "x floor"
HOST_TIME = "host time of an eager call (us)"
MEMORY_SAVED = "memory saved (MB)"


@dataclass
class Row:
    name: str
    microseconds: dict[str, Timing]
    # Further numbers, by the heading that the table gives them.
    figures: dict[str, float] = field(default_factory=dict)
    # Whether a peer's result has exactly our bits.
    same_bits: dict[str, bool] = field(default_factory=dict)
    # The peak during one call, beyond its inputs.
    allocated_bytes: dict[str, int] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)
    # Peers that were timed though their result was wrong.
    faults: dict[str, str] = field(default_factory=dict)
    problem: dict[str, Any] = field(default_factory=dict)
    # For a suite that does several things with each problem.
    job: str = ""
    # The time in short bursts of each "peer/variant". A peer's own time is its fastest variant's.
    variants: dict[str, Timing] = field(default_factory=dict)
    # How far a peer's worst row is from ours, as a share of its norm.
    differences: dict[str, float] = field(default_factory=dict)
    # Peers that were not timed, because they raised or gave a wrong result.
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.name if self.job in self.name else f"{self.name}: {self.job}"

    def speed_up(self, peer: str) -> float:
        return self.microseconds[peer].median / self.microseconds[OURS].median

    def add_floor(self, microseconds: float) -> None:
        self.figures[FLOOR] = microseconds
        self.figures[TIMES_FLOOR] = self.microseconds[OURS].median / microseconds

    def progress_line(self) -> str:
        timings = self.microseconds | self.variants
        parts = [f"{name} {_number(timing.median)} us" for name, timing in timings.items()]
        parts += [f"{name} {_number(value)}" for name, value in self.figures.items()]
        parts += [f"{peer} left out" for peer in self.unavailable]
        parts += [f"FAILED {failure}" for failure in self.failures.values()]
        return " | ".join([self.title, *parts])


@dataclass
class Report:
    suite: str
    machine: dict[str, object]
    rows: list[Row]
    summary: dict[str, float] = field(default_factory=dict)
    # Every problem and peer that failed.
    failures: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        jobs = dict.fromkeys(row.job for row in self.rows)
        for job, peer in itertools.product(jobs, self.peers()):
            rows = [row for row in self.rows if row.job == job and peer in row.microseconds]
            if ratios := [row.speed_up(peer) for row in rows]:
                subject = f"{job}: speed-up" if job else "speed-up"
                self.summary[f"{subject} over {peer}, geometric mean"] = geometric_mean(ratios)
                self.summary[f"{subject} over {peer}, least"] = min(ratios)

    def peers(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row.microseconds)
        return [name for name in names if name != OURS]

    def __rich__(self) -> Group:
        candidates = [OURS, *self.peers()]
        figures = list(dict.fromkeys(name for row in self.rows for name in row.figures))
        table = Table(title=f"{self.suite} on {self.machine['device']}", box=box.SIMPLE_HEAD)
        table.add_column("problem", overflow="fold")
        for heading in [f"{name} (us)" for name in candidates] + figures:
            table.add_column(heading, justify="right", overflow="fold")
        for row in self.rows:
            times = {name: timing.median for name, timing in row.microseconds.items()}
            numbers = [*map(times.get, candidates), *map(row.figures.get, figures)]
            table.add_row(row.title, *map(_number, numbers))

        notes = [f"{name}: {_number(value)}" for name, value in self.summary.items()]
        for peer in candidates:
            if verdicts := [row.same_bits[peer] for row in self.rows if peer in row.same_bits]:
                notes.append(f"same bits as {peer}: {sum(verdicts)} of {len(verdicts)}")
        reasons = dict.fromkeys(item for row in self.rows for item in row.unavailable.items())
        notes += [f"{peer} left out: {reason}" for peer, reason in reasons]
        notes += [fault for row in self.rows for fault in row.faults.values()]
        notes += [f"FAILED {failure}" for failure in self.failures]
        return Group(table, *map(escape, notes))


def times_floor(rows: Sequence[Row]) -> dict[str, float]:
    """For the summary: each job's time over its floor."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        subject = f"{row.job}: {TIMES_FLOOR}" if row.job else TIMES_FLOOR
        ratios.setdefault(f"{subject}, geometric mean", []).append(row.figures[TIMES_FLOOR])
    return {subject: geometric_mean(values) for subject, values in ratios.items()}


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"
