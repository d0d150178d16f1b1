"""The `ragtile quantize` command."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import Progress

from ragtile._checkpoints.choices import BF16, Choices, Words
from ragtile._checkpoints.convert import Conversion
from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.destination import check_free
from ragtile._checkpoints.files.layout import is_present, is_safetensors
from ragtile._checkpoints.files.sketch import sketch
from ragtile._checkpoints.writers import comfyui
from ragtile._checkpoints.writers.common import FP8_PER_TENSOR, Writer
from ragtile._cli import libraries
from ragtile._cli.common import device_for, progress_bars, reporting_errors
from ragtile._cli.texts import Text, read_text
from ragtile._tensor.checks import check_choice
from ragtile._tensor.formats import FORMATS, SEARCHED_FORMATS

_WORDS = Words("--format", "--set", "--method", "--asymmetric is given")
_FORMAT_HELP = (
    f"One of {', '.join(FORMATS)}; {FP8_PER_TENSOR} (one scale per matrix), for diffusion models; "
    f"or {BF16}, which decodes. Beside experts in 4 bits, the other layers get 8."
)


def _patterns(help: str) -> object:
    return typer.Option(metavar="PATTERN", help=f"{help} May be repeated.")


def _formats(settings: list[str]) -> dict[str, str]:
    formats: dict[str, str] = {}
    for setting in settings:
        pattern, _, format = setting.rpartition("=")
        if not pattern:
            raise ValueError(
                f"--set is {setting!r}; it must be PATTERN=FORMAT, as in 'o_proj=bf16'"
            )
        formats.pop(pattern, None)  # The last one wins.
        formats[pattern] = format
    return formats


def _check_options(choices: Choices, target: str, is_calibrated: bool) -> None:
    check_choice("--target", target, ("huggingface", "comfyui"))
    if target == "comfyui":
        words = _WORDS._replace(format="--format, for ComfyUI,")
        choices.check_formats(comfyui.WRITTEN_FORMATS, words)
    choices.check_formats([*FORMATS, FP8_PER_TENSOR], _WORDS)
    if is_calibrated and choices.method == "nearest":
        raise ValueError("--calibration guides the search, but --method is nearest")
    if is_calibrated and not choices.searched_format:
        raise ValueError(
            "--calibration guides the search, so --format must be one of "
            f"{', '.join(SEARCHED_FORMATS)}, not {choices.format}"
        )
    choices.check_options(_WORDS)


def _writer(checkpoint: Checkpoint, choices: Choices, target: str, path: Path) -> Writer | None:
    if not choices.quantized_formats:
        return None
    if target == "comfyui":
        return comfyui
    if libraries.is_for_diffusers(checkpoint):
        return libraries.denoiser(checkpoint, choices, path)
    choices.check_formats(FORMATS, _WORDS)
    return None


@contextmanager
def _headers_of(source: str) -> Iterator[Checkpoint]:
    """No weights are downloaded."""
    if is_present(Path(source)):
        yield Checkpoint(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        sketch(source, Path(folder))
        try:
            checkpoint = Checkpoint(folder)
            checkpoint.hub_name = source
            yield checkpoint
        except ValueError as error:  # The user knows it by its name.
            raise ValueError(str(error).replace(folder, source)) from None


def _searched(conversion: Conversion) -> list[str]:
    chosen, copied = conversion.selection.chosen, conversion.quantizer.copied
    return [name for name in chosen if chosen[name] in SEARCHED_FORMATS and name not in copied]


def _calibrate(
    conversion: Conversion, text: Text, device: torch.device, progress: Progress
) -> None:
    """Weights the search by what each layer is given when the model reads the text."""
    if conversion.model is None:
        raise ValueError(
            f"--calibration runs the model in transformers, but {conversion.why_no_model}"
        )
    from ragtile.integrations.transformers._calibration import calibrate
    from ragtile.integrations.transformers._windows import tokenizer_in, windows_of

    model, source = conversion.model, conversion.source
    tokenizer = tokenizer_in(source.checkpoint.folder)
    windows = windows_of(*text, tokenizer, model.model.config)
    found = calibrate(model, source.read, _searched(conversion), windows, device, progress)
    conversion.quantizer.importance, conversion.report.calibration = found


def quantize(
    source: Annotated[
        str, typer.Argument(help="A safetensors file, a model's folder, or a hub name.")
    ],
    format: Annotated[str, typer.Option(help=_FORMAT_HELP)],
    destination: Annotated[
        Path | None,
        typer.Argument(help="A new folder, or a new .safetensors file. A dry run needs none."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="PATTERN=FORMAT",
            help="Another format for these tensors. May be repeated, and the last match wins.",
        ),
    ] = None,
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
        str | None,
        typer.Option(
            metavar="FILE",
            help="Run the model over this text, JSON Lines file or data set, so that the search "
            "favours the weights that matter.",
        ),
    ] = None,
    tokens: Annotated[
        int, typer.Option(min=64, help="The most tokens of --calibration to use.")
    ] = 32768,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Only report the formats, the size and who can read it."),
    ] = False,
) -> None:
    """Quantize or decode a model's weights, and report each one's size and error."""
    if destination is None and not dry_run:
        raise typer.BadParameter("it is needed, except with --dry-run", param_hint="DESTINATION")
    device = device_for("converting")
    if method is None:
        method = "nearest" if calibration is None else "search"
    with reporting_errors():
        given = _formats(settings or []), method, not asymmetric, include or [], exclude or []
        choices = Choices(format, *given)
        _check_options(choices, target, calibration is not None)
        if destination is not None:
            check_free(destination)  # before a download, not after
        text = None if calibration is None else read_text("--calibration", calibration, tokens)

        def plan(checkpoint: Checkpoint) -> Conversion:
            is_file = target == "comfyui" or libraries.is_for_diffusers(checkpoint)
            path = destination or Path("DESTINATION" + ".safetensors" * is_file)
            writer = _writer(checkpoint, choices, target, path)
            conversion = Conversion(checkpoint, libraries.describe, choices, writer, path, device)
            if text and not _searched(conversion):
                raise ValueError(
                    f"--calibration would change nothing, since {source} has no weight that is "
                    "still to be given 4 bits; calibrate the unquantized model"
                )
            return conversion

        if dry_run:
            with _headers_of(source) as checkpoint:
                conversion = plan(checkpoint)
        else:
            assert destination is not None
            conversion = plan(Checkpoint(source, other_models=not is_safetensors(destination.name)))
            with progress_bars() as progress:
                if text:
                    _calibrate(conversion, text, device, progress)
                task = progress.add_task("Converting", total=conversion.report.source_size)
                conversion.write(partial(progress.advance, task))
    print(*conversion.report.lines(is_dry=dry_run), sep="\n")
