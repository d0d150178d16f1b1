"""`save_pretrained`: whole or not at all, and in the checkpoint's own names and convention.

`load_state_dict` takes those names back, as `Trainer` passes them for plain experts.
"""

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
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils.hub import create_and_tag_model_card

from ragtile.checkpoints import Storage, replacing, with_entries
from ragtile.integrations._layers.experts import uses_ragtile
from ragtile.integrations._wrapping import Method
from ragtile.integrations.transformers._architecture import Headers, ModelArchitecture
from ragtile.integrations.transformers._configuration import KEY, unmarked
from ragtile.integrations.transformers._quantizer import RagtileConfig, storage_of


def _unquantized_view(model: Any) -> Any:
    """transformers ignores the state dict that it is given if the model has a quantizer."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), hf_quantizer=None, config=copy.copy(model.config))
    return view


def _packed(
    model: Any, storage: Storage, given: Mapping[str, Tensor] | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    def describe(headers: Headers) -> ModelArchitecture:
        # FSDP2 and parametrizations give a module a class of their own.
        kind = next(
            each for each in type(model).__mro__ if not each.__module__.startswith("torch.")
        )
        with torch.device("meta"):
            plain = kind(unmarked(model.config))
        return ModelArchitecture(plain, headers)

    state = dict(model.state_dict() if given is None else given)
    tied = state.keys() - remove_tied_weights_from_state_dict(dict(state), model).keys()
    state |= {name: load_offloaded_parameter(model, name) for name in state if state[name].is_meta}
    return storage.pack(state, describe, model.dtype, tied=tied, is_whole=given is None)


def _write(original: Method, model: Any, folder: Any, **options: Any) -> None:
    if (storage := storage_of(model)) is None:
        original(model, folder, **options)
        return
    view = _unquantized_view(model)
    if not model._hf_peft_config_loaded:  # transformers then saves only the adapter.
        tensors, entries = _packed(model, storage, options.get("state_dict"))
        vars(view.config).pop(KEY, None)
        if entries:
            marked = copy.copy(getattr(model.config, KEY, None) or RagtileConfig())
            marked.mark(entries)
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
        settings = with_entries(json.loads(path.read_text()), {KEY: marked.marker} | marked.refusal)
        path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _in_own_names(model: Any, given: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    own = model.state_dict()
    if given.keys() <= own.keys():
        return given
    shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in own.items()}
    result = dict(given)
    for recipe in ModelArchitecture(model, revert_weight_conversion(model, shapes)).recipes:
        found = {name: given[name] for name in recipe.sources if name in given}
        if found.keys() <= own.keys():
            continue
        for name in found:
            del result[name]
        if len(found) < len(recipe.sources):  # A shard may end in the middle of a layer's experts.
            current = recipe.revert(own)
            found = current | {name: found[name].to(current[name]) for name in found}
        result |= recipe.convert(found[name] for name in recipe.sources)
    return result


def load_state_dict(
    original: Method, model: Any, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    if not getattr(model, "is_quantized", False) and uses_ragtile(model):
        state_dict = _in_own_names(model, state_dict)
    return original(model, state_dict, *args, **kwargs)
