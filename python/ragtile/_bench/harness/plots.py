"""Ways to draw a report."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ragtile._bench.harness.report import FLOOR, MEMORY_SAVED, OURS, Report, Row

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


def times_by_size(figure: "Figure", report: Report, size: str, down: str, across: str) -> None:
    """A grid of plots of time against `size`. The last three arguments are keys of a problem."""
    cells: dict[tuple[str, str], list[Row]] = {}
    for row in report.rows:
        cells.setdefault((row.problem[down], row.problem[across]), []).append(row)
    lines, columns = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
    figure.set_size_inches(1.5 + 3.2 * len(columns), 1 + 2.6 * len(lines))
    for (line, column), rows in cells.items():
        index = lines.index(line) * len(columns) + columns.index(column)
        axes = figure.add_subplot(len(lines), len(columns), index + 1)
        for color, name in enumerate([OURS, *report.peers()]):
            if timed := [row for row in rows if name in row.microseconds]:
                times = [row.microseconds[name].median for row in timed]
                axes.plot([row.problem[size] for row in timed], times, f"C{color}o-", label=name)
        sizes = [row.problem[size] for row in rows]
        axes.plot(sizes, [row.figures[FLOOR] for row in rows], "k.--", linewidth=1, label="floor")
        axes.set(title=f"{column}, {line}", xlabel=size, ylabel="time (us)")
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.set_xticks(sizes, map(str, sizes))
        axes.yaxis.set_major_formatter("{x:g}")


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
