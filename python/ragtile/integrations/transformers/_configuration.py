"""Finds a model's class and configuration. transformers never sees the model's folder."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ragtile.checkpoints import Checkpoint

KEY, REFUSAL_KEY = "quantization_config", "transformers_weights"
_CODE_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# For a configuration that does not name its class. The first that serves it is taken.
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModelForCausalLM",
    "AutoModel",
)


def model_class(config: Any, trusted_folder: Path | None = None, **hub_options: Any) -> Any:
    """`trusted_folder` is where the model's own code is, if that may run."""
    if trusted_folder is not None:
        own = getattr(config, "auto_map", {})
        classes = (r for r in own.values() if isinstance(r, str))  # A tokenizer's entry is a list.
        named = [r for r in classes if r.rpartition(".")[2] in (config.architectures or ())]
        if reference := next(filter(None, (*named, *map(own.get, _AUTO_CLASSES))), None):
            return get_class_from_dynamic_module(reference, trusted_folder, **hub_options)
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for auto in _AUTO_CLASSES:
        if found := getattr(transformers, auto)._model_mapping.get(type(config), None):
            return found[0] if isinstance(found, tuple) else found
    raise ValueError(f"transformers has no model for the type {config.model_type!r}")


def _with_infinities(found: dict[str, Any]) -> Any:
    """JSON has none, so transformers wraps them."""
    return float(found["__float__"]) if found.keys() == {"__float__"} else found


def stock_type(settings: dict[str, Any]) -> str | None:
    """A config.json's type or, if transformers lacks that, the type of a class that it names."""
    if settings.get("model_type") in CONFIG_MAPPING:
        return str(settings["model_type"])
    classes = (getattr(transformers, name, None) for name in settings.get("architectures") or ())
    return next((str(kind.config_class.model_type) for kind in classes if kind), None)


def empty_model(settings: dict[str, Any]) -> nn.Module:
    """The model of a config.json, on the meta device. No code from the checkpoint runs."""
    if (kind := stock_type(settings)) is None:
        raise ValueError(f"it does not know the type {settings['model_type']!r}")
    settings = json.loads(json.dumps(settings | {"model_type": kind}), object_hook=_with_infinities)
    config = CONFIG_MAPPING[kind].from_dict(settings)
    with torch.device("meta"):
        model: nn.Module = model_class(config)._from_config(config, attn_implementation="eager")
    return model


def _stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    dtypes = (
        checkpoint.header(name).dtype for name in checkpoint.tensors if name.endswith("weight")
    )
    return next((dtype for dtype in dtypes if dtype in _FLOATS), torch.bfloat16)


def _generation_config(checkpoint: Checkpoint) -> Any:
    if (checkpoint.folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(checkpoint.folder)
    if not checkpoint.config:
        return None
    # Older models have these settings among the others.
    return GenerationConfig.from_pretrained(
        checkpoint.folder, "config.json", _from_model_config=True
    )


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


def unmarked(config: Any) -> Any:
    """A copy that does not say how the model is quantized."""
    config = copy.deepcopy(config)
    text = getattr(config, "text_config", None) or config
    for part in (config, config.get_text_config(decoder=True), text):
        vars(part).pop(KEY, None)
        vars(part).pop(REFUSAL_KEY, None)
    return config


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
    config = unmarked(config)
    if dtype in (None, "auto"):
        dtype = config.dtype if config.dtype in _FLOATS else _stored_dtype(checkpoint)
    kind = kind or model_class(config, checkpoint.folder if trust else None, **access)
    if "generation_config" not in options and kind.can_generate():
        options["generation_config"] = _generation_config(checkpoint)
    return kind, options | {"config": config, "dtype": dtype}
