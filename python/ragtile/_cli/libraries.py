"""Asks transformers or diffusers, where they are installed, what a checkpoint's model is."""

from importlib.util import find_spec
from pathlib import Path

from ragtile._checkpoints.choices import Choices
from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.layout import Json, is_safetensors
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.readers.contents import Contents, Headers
from ragtile._checkpoints.source import Source
from ragtile._checkpoints.writers import comfyui
from ragtile._checkpoints.writers.diffusers import Denoiser
from ragtile._cli.common import cause_of


def describe(config: Json, headers: Headers) -> Architecture | str:
    if not find_spec("transformers"):
        return "transformers is not installed"
    try:
        from ragtile.integrations.transformers._architecture import described

        return described(config, headers)
    except Exception as error:  # Imports and constructors can raise anything.
        return f"transformers could not describe this model ({cause_of(error)})"


def is_for_diffusers(checkpoint: Checkpoint) -> bool:
    return "_class_name" in checkpoint.config


def denoiser(checkpoint: Checkpoint, choices: Choices, destination: Path) -> Denoiser:
    """Raises, with the route that works, unless diffusers will open the result."""
    formats, kind = comfyui.WRITTEN_FORMATS, checkpoint.config["_class_name"]
    if not (is_safetensors(destination.name) and set(choices.quantized_formats) <= set(formats)):
        raise ValueError(
            f"diffusers opens a quantized {kind} only from one file, in {' or '.join(formats)}; "
            f"give a destination such as {destination.stem}.safetensors and one of those formats, "
            "and the report will say how to load it"
        )
    if not find_spec("diffusers"):
        raise ValueError(
            f"choosing the layers of {kind} needs diffusers; install ragtile[diffusers]"
        )
    names = Source(Contents(checkpoint)).headers
    try:
        from ragtile.integrations._diffusers import linear_weights

        return Denoiser(kind, *linear_weights(checkpoint.config, names))
    except Exception as error:  # Imports and constructors can raise anything.
        raise ValueError(
            f"diffusers would not open the result ({cause_of(error)}); convert the single file "
            "that is published for ComfyUI, with --target comfyui"
        ) from error
