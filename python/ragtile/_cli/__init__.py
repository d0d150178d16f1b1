import contextlib
import dataclasses
import enum
import json
import re
import sys
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NoReturn

import torch
import typer
from rich.console import Console

from ragtile._bench.harness import plots
from ragtile._bench.harness.report import OURS, Report
from ragtile._bench.harness.runner import run_suite
from ragtile._bench.harness.suite import Conditions
from ragtile._bench.suites import SUITES
from ragtile._cli.convert import quantize
from ragtile._cli.evaluate import evaluate
from ragtile._functional import machine

app = typer.Typer(
    help="Padding-free FP8 grouped GEMM and low-precision quantizers.",
    add_completion=False,
    no_args_is_help=True,
)


SuiteName = enum.StrEnum("SuiteName", list(SUITES))  # type: ignore[misc]


class Device(enum.StrEnum):
    cpu = enum.auto()
    cuda = enum.auto()


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(1)


def _select_device(name: str, asked: Device | None) -> torch.device:
    suite = SUITES[name]
    has_gpu = machine.runs_on_gpu()
    if asked == Device.cuda and not has_gpu:
        _fail(f"--device is cuda, but no GPU here can run the {name} suite; see `ragtile info`")
    device = asked or (Device.cuda if has_gpu else Device.cpu)
    if suite.needs_gpu and device == Device.cpu:
        _fail(f"the {name} suite runs only on a GPU")
    return torch.device(device.value)


def _select_problems(problems: Sequence[Any], match: str) -> list[Any]:
    try:
        pattern = re.compile(match)
    except re.error as error:
        _fail(f"--match is {match!r}, which is not a regular expression: {error}")
    selected = [problem for problem in problems if pattern.search(problem.name)]
    if not selected:
        _fail(f"no problem's name contains {match!r}; try {problems[0].name!r}")
    return selected


def _select_peers(names: Collection[str], peer: str) -> list[str]:
    selected = [name for name in names if peer in name]
    if not selected and peer != OURS:
        _fail(f"no peer's name contains {peer!r}; this suite has {', '.join(names)}")
    return selected


def _run_suite(name: str, device: torch.device, match: str, peer: str, sustained: bool) -> Report:
    suite = SUITES[name]
    if suite.needs_package and find_spec(suite.needs_package) is None:
        _fail(f"the {name} suite needs {suite.needs_package}, which is not installed")
    problems = _select_problems(suite.problems(device), match)
    conditions = Conditions(device, _select_peers(suite.peers(device), peer), sustained)
    with contextlib.redirect_stdout(sys.stderr):  # peers print, and stdout is for the report
        return run_suite(name, suite, problems, conditions)


def _check_plot(path: Path) -> None:
    """Before minutes of measuring, not after."""
    if find_spec("matplotlib") is None:
        _fail("--plot needs matplotlib; install it, or ragtile[plots]")
    if path.suffix not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        _fail(f"--plot is {path}; it must be a .png, .svg or .pdf file in a folder that exists")


@app.command()
def info() -> None:
    """Show the version, the backends and the devices."""
    for name, value in machine.overview().items():
        print(f"{name:<14}{value}")


@app.command()
def bench(
    suite: Annotated[SuiteName, typer.Option(help="What to measure.")] = SuiteName["gemm"],
    device: Annotated[
        Device | None, typer.Option(help="By default the GPU, if it can run the suite.")
    ] = None,
    match: Annotated[
        str, typer.Option(help="Run only problems whose name contains this regular expression.")
    ] = "",
    peer: Annotated[
        str,
        typer.Option(help="Run only peers whose name contains this; `ragtile` times ours alone."),
    ] = "",
    sustained: Annotated[
        bool, typer.Option("--sustained", help="Time after seconds of load, not in short bursts.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the results in this file.")] = None,
) -> None:
    """Check each result, then time it beside its peers."""
    if plot is not None:
        _check_plot(plot)
    report = _run_suite(suite.value, _select_device(suite.value, device), match, peer, sustained)
    if as_json:
        print(json.dumps(dataclasses.asdict(report), indent=1))
    else:
        Console(width=None if sys.stdout.isatty() else 160, highlight=False).print(report)
    if plot is not None and report.rows:
        try:
            plots.save(report, SUITES[suite.value].draw, plot)
        except OSError as error:
            _fail(f"could not write --plot: {error}")
    if report.failures:
        _fail("\n".join(report.failures))


app.command()(quantize)
app.command()(evaluate)
