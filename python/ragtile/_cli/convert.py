"""The `ragtile quantize` command."""

import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from ragtile._checkpoints.convert import Conversion
from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.destination import check_free
from ragtile._checkpoints.files.layout import Json, is_safetensors
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.readers.contents import Headers
from ragtile._checkpoints.report import printable
from ragtile._checkpoints.writers.common import FP8_PER_TENSOR
from ragtile._functional.machine import runs_on_gpu, why_gpu_is_unusable
from ragtile._tensor.formats import FORMATS, SEARCHED_FORMATS

_FORMAT_HELP = (
    f"One of {', '.join(FORMATS)}; or {FP8_PER_TENSOR} (one scale per matrix), "
    "for --target comfyui only."
)


def _patterns(help: str) -> object:
    return typer.Option(metavar="PATTERN", help=f"{help} May be repeated.")


def _read_calibration(path: Path, method: str, format: str) -> str:
    if method == "nearest":
        raise ValueError("--calibration guides the search, but --method is nearest")
    if format not in SEARCHED_FORMATS:
        able = ", ".join(SEARCHED_FORMATS)
        raise ValueError(
            f"--calibration guides the search, so --format must be one of {able}, not {format}"
        )
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise OSError(f"--calibration {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"--calibration {path} is not UTF-8 text: {error}") from None
    if not text:
        raise ValueError(f"--calibration {path} is empty")
    return text


def _describe(config: Json, headers: Headers) -> Architecture | str:
    if not find_spec("transformers"):
        return "transformers is not installed"
    try:
        from ragtile.integrations.transformers._architecture import described

        return described(config, headers)
    except Exception as error:  # Imports and constructors can raise anything.
        cause = " ".join(str(error).split()) or repr(error)
        return f"transformers could not describe this model ({cause})"


def _calibrate(
    conversion: Conversion, text: str, origin: Path, device: torch.device, progress: Progress
) -> None:
    """Weights the search by what each layer is given when the model reads `text`."""
    if conversion.model is None:
        raise ValueError(
            f"--calibration runs the model in transformers, but {conversion.why_no_model}"
        )
    from ragtile.integrations.transformers._calibration import calibrate, windows_of

    model, source, chosen = conversion.model, conversion.source, conversion.selection.chosen
    windows = windows_of(text, origin, source.checkpoint.folder, model.model.config)
    found = calibrate(model, source.read, chosen, windows, device, progress)
    conversion.quantizer.importance, conversion.report.calibration = found


def quantize(
    source: Annotated[
        str, typer.Argument(help="A safetensors file, a model's folder, or a hub name.")
    ],
    destination: Annotated[Path, typer.Argument(help="A new folder, or a new .safetensors file.")],
    format: Annotated[str, typer.Option(help=_FORMAT_HELP)],
    target: Annotated[
        str, typer.Option(help="Whose convention to write: huggingface or comfyui.")
    ] = "huggingface",
    include: Annotated[
        list[str] | None, _patterns("Also quantize these tensors, such as lm_head.")
    ] = None,
    exclude: Annotated[
        list[str] | None, _patterns("Keep these tensors, such as layers.0 or '*_attn'.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            help="nearest, or search, which loses less in 4 bits. "
            "By default nearest, or search with --calibration."
        ),
    ] = None,
    asymmetric: Annotated[
        bool,
        typer.Option(
            "--asymmetric", help="Give each group of INT4 a zero point, which loses less."
        ),
    ] = False,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Run the model over this UTF-8 text, so that the search favours the weights that "
            "matter. The whole model must fit in memory.",
        ),
    ] = None,
) -> None:
    """Quantize a model's weights, and report each one's size and error."""
    device = torch.device("cuda" if runs_on_gpu() else "cpu")
    if reason := why_gpu_is_unusable():
        print(f"warning: converting on the CPU, because {reason}", file=sys.stderr)
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    if method is None:
        method = "search" if calibration else "nearest"
    try:
        check_free(destination)  # before a download, not after
        text = _read_calibration(calibration, method, format) if calibration else ""
        checkpoint = Checkpoint(source, other_models=not is_safetensors(destination.name))
        choices = format, method, not asymmetric, target, include or [], exclude or []
        conversion = Conversion(checkpoint, _describe, *choices, device)
        with progress:
            if calibration:
                _calibrate(conversion, text, calibration, device, progress)
            total = sum(stored.size for stored in checkpoint.tensors.values())
            task = progress.add_task("Quantizing", total=total)
            conversion.write(destination, partial(progress.advance, task))
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None
    print(*conversion.report.lines(), sep="\n")
