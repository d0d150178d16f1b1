"""Finds what transformers would read from a model's folder, which it never sees."""

import copy
import os
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig

from ragtile._checkpoints.architecture import model_class, stock_type
from ragtile._checkpoints.files import CONFIG, Checkpoint
from ragtile._checkpoints.markers import KEY
from ragtile._checkpoints.refusal import REFUSAL_KEY
from ragtile._tensor.checks import FLOATS

_CODE_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")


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


def _read_config(
    place: Any, model: Any, trust: bool | None, access: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Also gives the options that are not the configuration's."""
    settings, _ = PreTrainedConfig.get_config_dict(place, **access)
    kind = stock_type(settings)
    has_trusted_code = trust and "AutoConfig" in settings.get("auto_map", {})
    if model is not None:
        config, options = model.config_class.from_pretrained(
            place, return_unused_kwargs=True, **access, **options
        )
    elif kind in (None, settings.get("model_type")) or has_trusted_code:
        config, options = AutoConfig.from_pretrained(
            place, return_unused_kwargs=True, trust_remote_code=trust, **access, **options
        )
    else:  # Its type is its publisher's own, but it names one of transformers' classes.
        settings.pop("auto_map", None)  # That code is not used, so it will not be saved.
        config, options = CONFIG_MAPPING[kind].from_dict(
            settings | {"model_type": kind}, return_unused_kwargs=True, **options
        )
    return config, {key: value for key, value in options.items() if key not in access}


def configured(
    checkpoint: Checkpoint, options: dict[str, Any], hub_options: dict[str, Any], kind: Any
) -> tuple[Any, dict[str, Any]]:
    """The model's class, unless `kind` is one, and the options for its `from_pretrained`."""
    config, trust = options.pop("config", None), options.pop("trust_remote_code", False)
    # The model's code may be in another repository.
    access = {key: hub_options[key] for key in _CODE_OPTIONS if key in hub_options}
    access["code_revision"] = options.pop("code_revision", None)
    if config is None and "model_type" not in checkpoint.config:
        raise ValueError(f"{checkpoint.folder} has no config.json with a model_type")
    dtype = options.pop("dtype", options.pop("torch_dtype", None))
    if config is None or isinstance(config, str | os.PathLike):
        config, options = _read_config(config or checkpoint.folder, kind, trust, access, options)
    config = copy.deepcopy(config)
    for part in (
        config,
        config.get_text_config(decoder=True),
        getattr(config, "text_config", None) or config,
    ):
        vars(part).pop(KEY, None)
        vars(part).pop(REFUSAL_KEY, None)
    if dtype in (None, "auto"):
        dtype = config.dtype if config.dtype in FLOATS else _stored_dtype(checkpoint)
    kind = kind or model_class(config, checkpoint.folder if trust else None, **access)
    if "generation_config" not in options and kind.can_generate():
        options["generation_config"] = _generation_config(checkpoint)
    return kind, options | {"config": config, "dtype": dtype}
