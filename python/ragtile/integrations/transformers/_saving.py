"""`save_pretrained`: whole or not at all, and in the checkpoint's own names and convention."""

import copy
import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from torch import Tensor
from transformers.utils.hub import create_and_tag_model_card

from ragtile._checkpoints.architecture import Architecture
from ragtile._checkpoints.markers import KEY
from ragtile._checkpoints.misreadings import evenly_scaled
from ragtile._checkpoints.refusal import REFUSAL_KEY, with_entries
from ragtile._checkpoints.replacement import replacing
from ragtile.integrations.transformers._implementation import uses_ragtile
from ragtile.integrations.transformers._options import RagtileConfig
from ragtile.integrations.transformers._storage import Storage as Storage  # Pickles look here.
from ragtile.integrations.transformers._storage import any_quantized, storage_of
from ragtile.integrations.transformers._wrapping import Method


def _unquantized_view(model: Any) -> Any:
    """transformers ignores the state dict that it is given if the model has a quantizer."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), hf_quantizer=None, config=copy.copy(model.config))
    return view


def _apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage()
        is_alone = tensor.nbytes == memory.nbytes() and memory.data_ptr() not in seen
        result[name] = tensor if is_alone else tensor.clone()
        seen.add(memory.data_ptr())
    return result


def _packed(
    model: Any, storage: Storage, state: Mapping[str, Tensor] | None
) -> tuple[dict[str, Tensor], RagtileConfig | None]:
    """The convention is chosen anew, because layers may have been decoded since they loaded."""
    weights: dict[str, Any] = storage.weights(model, state)
    if not any_quantized(weights):
        return _apart(weights), None
    # FSDP2 and parametrizations give a module a class of their own.
    kind = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
    config = copy.deepcopy(model.config)
    vars(config).pop(KEY, None)
    with torch.device("meta"):
        plain = kind(config)
    headers = {name: weight.to("meta") for name, weight in weights.items()}
    convention = storage.convention(Architecture(plain, headers), headers)
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        tensors |= convention.pack(name, weight)
    marked = copy.copy(getattr(model.config, KEY, None) or RagtileConfig())
    marked.mark(convention, evenly_scaled(weights))
    return _apart(tensors), marked


def _write(original: Method, model: Any, folder: Any, **options: Any) -> None:
    if (storage := storage_of(model)) is None:
        original(model, folder, **options)
        return
    view = _unquantized_view(model)
    if not model._hf_peft_config_loaded:  # transformers then saves only the adapter.
        tensors, marked = _packed(model, storage, options.get("state_dict"))
        vars(view.config).pop(KEY, None)
        if marked:
            setattr(view.config, KEY, marked)
            if options.get("state_dict") is None:
                setattr(model.config, KEY, marked)
        options |= {"state_dict": tensors, "save_original_format": False}
    original(view, folder, **options)


def _push(model: Any, folder: Path, before: Any, token: Any, options: dict[str, Any]) -> None:
    """As transformers does, which would push the files before they are in their place."""
    commit = {key: options.pop(key) for key in ("commit_message", "create_pr") if key in options}
    name = HfApi().create_repo(
        options.pop("repo_id", folder.name), exist_ok=True, token=token, **options
    )
    card = create_and_tag_model_card(name.repo_id, model.model_tags, token=token)
    card.save(folder / "README.md")
    model._upload_modified_files(folder, name.repo_id, before, token=token, **commit)


def save_pretrained(original: Method, model: Any, *args: Any, **kwargs: Any) -> None:
    if storage_of(model) is None and not uses_ragtile(model):
        original(model, *args, **kwargs)
        return
    options = inspect.signature(original).bind(model, *args, **kwargs).arguments
    del options["self"]
    folder, others = Path(options.pop("save_directory")), options.pop("kwargs", {})
    is_writer = model.should_save_on_this_rank(options.get("is_main_process", True))
    if options.get("distributed_checkpoint"):  # Every rank writes, in PyTorch's own format.
        _write(original, model, os.fspath(folder), **options, **others)
        return
    pushes = options.pop("push_to_hub", False)
    if is_writer:
        before = model._get_files_timestamps(folder) if pushes and folder.exists() else {}
        with replacing(folder) as staged:
            _write(original, model, staged, **options, **others)
        if pushes:
            _push(model, folder, before, options.get("token"), others)
    else:  # It may have to help gather the weights.
        _write(original, model, folder, **options, **others)
    model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))


def write_config(
    original: Method, config: Any, json_file_path: Any, *args: Any, **kwargs: Any
) -> None:
    """transformers leaves out the entry that stops its loader from misreading the model."""
    original(config, json_file_path, *args, **kwargs)
    marked = getattr(config, KEY, None)
    if isinstance(marked, RagtileConfig) and marked.refusal:
        path = Path(json_file_path)
        settings = with_entries(json.loads(path.read_text()), {REFUSAL_KEY: marked.refusal})
        path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
