import contextlib
import dataclasses
import enum
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NoReturn, Protocol, TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import track

from ragtile import _machine
from ragtile._bench import (
    gemm_suite,
    layer_suite,
    microscaled_suite,
    quantize_suite,
    training_suite,
)
from ragtile._bench.candidate import WrongResult
from ragtile._bench.layers import layer_problems
from ragtile._bench.report import Report
from ragtile._checkpoints.command import quantize

app = typer.Typer(
    help="Padding-free FP8 grouped GEMM and low-precision quantizers.",
    add_completion=False,
    no_args_is_help=True,
)


class Suite(enum.StrEnum):
    gemm = enum.auto()
    quantize = enum.auto()
    paper = enum.auto()
    unseen = enum.auto()
    edges = enum.auto()
    training = enum.auto()
    layer = enum.auto()
    microscaled = enum.auto()


class Device(enum.StrEnum):
    cpu = enum.auto()
    cuda = enum.auto()


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Item = TypeVar("_Item", bound=_Named)
_Maker = TypeVar("_Maker")


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(1)


def _select(items: Sequence[_Item], match: str) -> Iterable[_Item]:
    selected = [item for item in items if match in item.name]
    if not selected:
        _fail(f"no problem's name contains {match!r}; try {items[0].name!r}")
    return track(selected, "Checking and timing", console=Console(stderr=True), transient=True)


def _peers(makers: Mapping[str, _Maker], peer: str) -> dict[str, _Maker]:
    selected = {name: maker for name, maker in makers.items() if peer in name}
    if not selected:
        _fail(f"no peer's name contains {peer!r}; this suite has {', '.join(makers)}")
    return selected


def _run_suite(
    suite: Suite, device: torch.device, match: str, peer: str, sustained: bool
) -> Report:
    if suite == Suite.quantize:
        return quantize_suite.run(
            _select(quantize_suite.jobs(device), match),
            _peers(quantize_suite.PEERS, peer),
            device,
            sustained,
        )
    if suite == Suite.training:
        selected = _select(training_suite.problems(device), match)
        return training_suite.run(selected, _peers(training_suite.PEERS, peer), device, sustained)
    if suite == Suite.layer:
        layers = _select(layer_problems(device), match)
        return layer_suite.run(layers, _peers(layer_suite.PEERS, peer), device, sustained)
    if suite == Suite.microscaled:
        selected = _select(microscaled_suite.problems(device), match)
        peers = _peers(microscaled_suite.PEERS, peer)
        return microscaled_suite.run(selected, peers, device, sustained)
    if suite in (Suite.unseen, Suite.edges) and device.type == "cpu":
        _fail(f"the {suite} suite runs only on a Hopper GPU")
    problems, makers = gemm_suite.contents(suite, device)
    return gemm_suite.run(suite, _select(problems, match), _peers(makers, peer), device, sustained)


def _check_plot(path: Path) -> None:
    """Before minutes of measuring, not after."""
    if find_spec("matplotlib") is None:
        _fail("--plot needs matplotlib; install it, or ragtile[plots]")
    if path.suffix not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        _fail(f"--plot is {path}; it must be a .png, .svg or .pdf file in a folder that exists")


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
    peer: Annotated[str, typer.Option(help="Run only peers whose name contains this.")] = "",
    sustained: Annotated[
        bool, typer.Option("--sustained", help="Time after seconds of load, not in short bursts.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the speed-ups in this file.")] = None,
) -> None:
    """Check each result, then time it beside its peers."""
    if plot is not None:
        _check_plot(plot)
    has_gpu = _machine.runs_on_gpu(needs_gemm=suite != Suite.quantize)
    if device == Device.cuda and not has_gpu:
        _fail(f"--device is cuda, but no GPU here can run the {suite} suite; see `ragtile info`")
    chosen = torch.device((device or (Device.cuda if has_gpu else Device.cpu)).value)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # peers print, and stdout is for the report
            report = _run_suite(suite, chosen, match, peer, sustained)
    except (WrongResult, torch.OutOfMemoryError) as error:
        _fail(str(error))
    if as_json:
        print(json.dumps(dataclasses.asdict(report), indent=1))
    else:
        Console(width=None if sys.stdout.isatty() else 160, highlight=False).print(report)
    if plot is not None:
        from ragtile._bench.plot import save

        try:
            save(report, plot)
        except OSError as error:
            _fail(f"could not write --plot: {error}")


app.command()(quantize)
