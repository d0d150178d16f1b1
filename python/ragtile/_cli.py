import contextlib
import dataclasses
import enum
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, NoReturn, Protocol, TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import track

from ragtile import _machine
from ragtile._bench import gemm_suite, problems, quantize_suite
from ragtile._bench.candidate import WrongResult
from ragtile._bench.report import Report

app = typer.Typer(
    help="Padding-free FP8 grouped GEMM and low-precision quantizers.",
    add_completion=False,
    no_args_is_help=True,
)


class Suite(enum.StrEnum):
    gemm = enum.auto()
    quantize = enum.auto()


class Device(enum.StrEnum):
    cpu = enum.auto()
    cuda = enum.auto()


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Item = TypeVar("_Item", bound=_Named)


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(1)


def _select(items: Sequence[_Item], match: str) -> Iterable[_Item]:
    selected = [item for item in items if match in item.name]
    if not selected:
        _fail(f"no problem's name contains {match!r}; try {items[0].name!r}")
    return track(selected, "Checking and timing", console=Console(stderr=True), transient=True)


def _run_suite(suite: Suite, device: torch.device, match: str, sustained: bool) -> Report:
    if suite == Suite.quantize:
        return quantize_suite.run(_select(quantize_suite.jobs(device), match), device, sustained)
    makers = gemm_suite.GPU_MAKERS if device.type == "cuda" else gemm_suite.CPU_MAKERS
    selected = _select(problems.workloads(device), match)
    return gemm_suite.run(suite, selected, makers, device, sustained)


@app.command()
def info() -> None:
    """Show the version, the backends and the devices."""
    for name, value in _machine.overview().items():
        print(f"{name:<14}{value}")


@app.command()
def bench(
    suite: Annotated[Suite, typer.Option(help="What to measure.")] = Suite.gemm,
    device: Annotated[
        Device | None, typer.Option(help="By default the GPU, if it can run the suite.")
    ] = None,
    match: Annotated[str, typer.Option(help="Run only problems whose name contains this.")] = "",
    sustained: Annotated[
        bool, typer.Option("--sustained", help="Time after seconds of load, not in short bursts.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Check each result, then time it beside its peers."""
    has_gpu = _machine.runs_on_gpu(needs_gemm=suite != Suite.quantize)
    if device == Device.cuda and not has_gpu:
        _fail(f"--device is cuda, but no GPU here can run the {suite} suite; see `ragtile info`")
    chosen = torch.device((device or (Device.cuda if has_gpu else Device.cpu)).value)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # peers print, and stdout is for the report
            report = _run_suite(suite, chosen, match, sustained)
    except (WrongResult, torch.OutOfMemoryError) as error:
        _fail(str(error))
    if as_json:
        print(json.dumps(dataclasses.asdict(report), indent=1))
    else:
        Console(width=None if sys.stdout.isatty() else 160, highlight=False).print(report)
