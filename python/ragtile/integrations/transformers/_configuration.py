"""Finds what transformers would read from a model's folder, which it never sees."""

import copy
import os
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from ragtile._checkpoints.architecture import model_class
from ragtile._checkpoints.files import CONFIG, Checkpoint
from ragtile._checkpoints.markers import KEY
from ragtile._tensor.checks import FLOATS


def _stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    dtypes = (
        checkpoint.header(name).dtype for name in checkpoint.tensors if name.endswith("weight")
    )
    return next((dtype for dtype in dtypes if dtype in FLOATS), torch.bfloat16)


def _generation_config(checkpoint: Checkpoint) -> Any:
    if (checkpoint.folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(checkpoint.folder)
    if not checkpoint.config:
        return None
    # Older models have these settings among the others.
    return GenerationConfig.from_pretrained(checkpoint.folder, CONFIG, _from_model_config=True)


def configured(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's class, and the options for its `from_pretrained`."""
    config, trust = options.pop("config", None), options.pop("trust_remote_code", False)
    if config is None and "model_type" not in checkpoint.config:
        raise ValueError(f"{checkpoint.folder} has no config.json with a model_type")
    dtype = options.pop("dtype", options.pop("torch_dtype", None))
    if config is None or isinstance(config, str | os.PathLike):
        config, options = AutoConfig.from_pretrained(
            config or checkpoint.folder,
            return_unused_kwargs=True,
            trust_remote_code=trust,
            **options,
        )
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop(KEY, None)
    if dtype in (None, "auto"):
        dtype = config.dtype if config.dtype in FLOATS else _stored_dtype(checkpoint)
    kind = model_class(config, checkpoint.folder if trust else None)
    if "generation_config" not in options and kind.can_generate():
        options["generation_config"] = _generation_config(checkpoint)
    return kind, options | {"config": config, "dtype": dtype}
