"""Ways to draw a report."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ragtile._bench.harness.report import MEMORY_SAVED, Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Draw = Callable[["Figure", Report], None]


def speed_ups_by_problem(figure: "Figure", report: Report) -> None:
    figure.set_size_inches(8, 1.8 + 0.24 * len(report.rows))
    axes = figure.subplots()
    axes.set_yticks(range(len(report.rows)), [row.title for row in report.rows])
    for peer in report.peers():
        positions = [i for i, row in enumerate(report.rows) if peer in row.microseconds]
        axes.plot([report.rows[i].speed_up(peer) for i in positions], positions, "o", label=peer)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("ragtile's speed-up over each peer")
    axes.invert_yaxis()


def speed_ups_by_group_size(figure: "Figure", report: Report) -> None:
    figure.set_size_inches(10, 4)
    speed, memory = figure.subplots(1, 2, sharex=True)
    sizes = [row.problem["m"] / row.problem["groups"] for row in report.rows]
    for shift, peer in enumerate(report.peers()):
        speed_ups = [row.speed_up(peer) for row in report.rows]
        speed.plot([size * 1.08**shift for size in sizes], speed_ups, ".", label=peer)
    speed.axhline(1, color="black", linewidth=1)
    speed.set_ylabel("ragtile's speed-up")
    memory.plot(sizes, [row.figures.get(MEMORY_SAVED, float("nan")) for row in report.rows], "k.")
    memory.set_ylabel(MEMORY_SAVED)
    for axes in (speed, memory):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel("mean rows in a group")


def save(report: Report, draw: Draw, path: Path) -> None:
    from matplotlib.figure import Figure  # an optional dependency

    figure = Figure(layout="constrained")
    draw(figure, report)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.suptitle(f"{report.suite} suite on {report.machine['device']}")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    labelled = [line for label, line in lines.items() if not str(label).startswith("_")]
    if labelled:
        figure.legend(handles=labelled, loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)
