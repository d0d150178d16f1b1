"""The `ragtile evaluate` command."""

import json
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

import torch
import typer

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.readers.contents import Contents
from ragtile._checkpoints.source import Source
from ragtile._checkpoints.storage import any_quantized
from ragtile._cli.common import device_for, progress_bars, reporting_errors
from ragtile._cli.libraries import describe
from ragtile._cli.texts import read_text
from ragtile._tensor.checks import check_activation_format

# For each figure, its label and how its numbers are written.
_ROWS = {
    "perplexity": ("Perplexity", ".3f"),
    "reference_perplexity": ("Reference's perplexity", ".3f"),
    "perplexity_ratio": ("Their ratio", ".4f"),
    "kl_divergence": ("KL divergence, in nats", ".4f"),
    "top_token_agreement": ("Same top token", ".1%"),
}


def _open(
    name: str, device: torch.device, activation_format: str | None = None
) -> tuple[Checkpoint, Any, bool]:
    """Also gives the model, and whether it is streamed. A quantized one runs on ragtile."""
    from ragtile.integrations.transformers import from_pretrained
    from ragtile.integrations.transformers._streaming import StreamedModel

    checkpoint = Checkpoint(name)
    if "model_type" not in checkpoint.config:
        raise ValueError(f"{name} has no config.json with a model_type")
    contents = Contents(checkpoint, strict=False)
    if any_quantized(contents.headers) or contents.left_out:
        place = "auto" if device.type == "cuda" else None
        options: dict[str, Any] = {"dtype": torch.float32, "device_map": place}
        return (
            checkpoint,
            from_pretrained(name, activation_format=activation_format, **options),
            False,
        )
    if activation_format is not None:
        raise ValueError(f"--activation-format is given, but {name} has no quantized weights")
    source = Source(contents)
    if isinstance(architecture := describe(checkpoint.config, source.headers), str):
        raise ValueError(f"{name} cannot be run, because {architecture}")
    model = StreamedModel(architecture, source.read, device).model
    model.name_or_path = name
    return checkpoint, model, True


def evaluate(
    model: Annotated[str, typer.Argument(help="A model's folder or hub name, quantized or not.")],
    text: Annotated[
        str, typer.Option(metavar="FILE", help="A text, a JSON Lines file or a data set to score.")
    ],
    reference: Annotated[
        str | None, typer.Option(help="The model to compare with, usually the original.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=64, help="The most tokens of --text to use.")] = 8192,
    activation_format: Annotated[
        str | None, typer.Option(help="Run MODEL with these activations, such as fp8_per_token.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Measure a model's perplexity, and how far its predictions are from a reference's."""
    device = device_for("evaluating")
    with reporting_errors():
        check_activation_format(activation_format)
        scored = read_text("--text", text, tokens)
        if not find_spec("transformers"):
            raise ValueError("evaluating needs transformers; install ragtile[transformers]")
        import transformers

        from ragtile.integrations.transformers._evaluation import predictions, scores
        from ragtile.integrations.transformers._windows import tokenizer_in, windows_of

        transformers.logging.disable_progress_bar()
        opened = [_open(model, device, activation_format)]
        if reference is not None:
            opened.append(_open(reference, device))
        checkpoint, last, _ = opened[-1]
        tokenizer = tokenizer_in(checkpoint.folder)
        windows = windows_of(*scored, tokenizer, last.config)
        ours, *theirs = (
            predictions(each, windows, tokenizer.mask_token_id, is_streamed=is_streamed)
            for _, each, is_streamed in opened
        )
        with progress_bars() as progress:
            advance = partial(progress.advance, progress.add_task("Scoring", total=len(windows)))
            count, figures = scores(ours, theirs[0] if theirs else None, advance)
    if as_json:
        found = {name: estimate._asdict() for name, estimate in figures.items()}
        print(json.dumps({"tokens": count} | found, indent=1))
        return
    print(f"Scored {count:,} tokens on {device.type}. Each ± is a standard error.")
    for name, (value, error) in figures.items():
        label, style = _ROWS[name]
        print(f"{label:<24}{value:>10{style}} ± {error:{style}}")
