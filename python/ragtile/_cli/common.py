"""What the commands that read models share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from ragtile._checkpoints.report import printable
from ragtile._functional.machine import runs_on_gpu, why_gpu_is_unusable


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Bad input gives one line and the exit status 1."""
    try:
        yield
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None


def cause_of(error: Exception) -> str:
    """In one line."""
    return " ".join(str(error).split()) or repr(error)


def device_for(activity: str) -> torch.device:
    if reason := why_gpu_is_unusable():
        print(f"warning: {activity} on the CPU, because {reason}", file=sys.stderr)
    return torch.device("cuda" if runs_on_gpu() else "cpu")


def progress_bars() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)
