"""Feeds a checkpoint to transformers' loader, one tensor at a time."""

import contextlib
import copy
import ctypes
import os
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ragtile import Quantized
from ragtile.checkpoints import Checkpoint, Loading, Storage, is_ours
from ragtile.integrations._layers.norms import fuse_norms
from ragtile.integrations._layers.quantized import (
    QuantizedExperts,
    QuantizedLinear,
    experts_class,
)
from ragtile.integrations._layers.routers import use_route
from ragtile.integrations._wrapping import Method
from ragtile.integrations.transformers._architecture import ModelArchitecture
from ragtile.integrations.transformers._caching import Caching, cache_device
from ragtile.integrations.transformers._configuration import KEY, configured
from ragtile.integrations.transformers._quantizer import RagtileConfig

_PLACE_OPTIONS = ("revision", "cache_dir", "subfolder")
_HUB_OPTIONS = (*_PLACE_OPTIONS, "token", "local_files_only", "force_download")
_REFUSED_OPTIONS = (
    *(KEY, "state_dict", "key_mapping", "variant", "ignore_mismatched_sizes"),
    *("tp_plan", "tp_size", "device_mesh", "distributed_config"),
)
_NAMES_SHOWN = 12


def _release_freed() -> None:
    """Reading leaves freed buffers between the weights, and glibc would keep them resident."""
    ctypes.CDLL(None).malloc_trim(0)


class Deferred:
    """transformers indexes each stored tensor, and then moves and casts it."""

    def __init__(self, read: Callable[[torch.device, torch.dtype | None], Tensor]) -> None:
        self._read = read

    def __getitem__(self, _: object) -> "Deferred":
        return self

    def to(self, device: torch.device | str | int, dtype: torch.dtype | None) -> Tensor:
        tensor = self._read(torch.device(device), dtype)
        _release_freed()
        return tensor


def _check_complete(loading: Loading, *, for_new_task: bool) -> None:
    """transformers would make up what is missing, and only log it.

    A class for another task than the checkpoint's, such as a classifier, gets a new head.
    """
    architecture, ties = loading.model, loading.model.ties
    model: Any = architecture.model
    filled = {ties.get(name, name) for recipe in architecture.recipes for name in recipe.targets}
    replaced = set(map(architecture.holder, loading.held))
    optional = [*model._keys_to_ignore_on_load_missing, *model._keys_to_ignore_on_save]
    if for_new_task and model.base_model is not model:
        optional.append(rf"^(?!{model.base_model_prefix}\.)")

    def is_optional(name: str) -> bool:
        is_needed = architecture.is_output_head(name) or architecture.holder(name) in replaced
        return not is_needed and any(re.search(pattern, name) for pattern in optional)

    names = (name for name in architecture.parameters if ties.get(name, name) not in filled)
    if missing := [name for name in names if not is_optional(name)]:
        problem = f"the checkpoint has nothing for {', '.join(missing[:_NAMES_SHOWN])}"
        if len(missing) > _NAMES_SHOWN:
            problem += f" and {len(missing) - _NAMES_SHOWN} more"
        if strays := [
            n for n in architecture.unused if isinstance(architecture.headers[n], Quantized)
        ]:
            problem += f", and {type(model).__name__} has no place for its quantized {strays[0]}"
        raise ValueError(problem)


def _replace_modules(loading: Loading, choices: RagtileConfig) -> None:
    held_by: dict[str, dict[str, Quantized]] = defaultdict(dict)
    for name, header in loading.held.items():
        layer, _, own = name.rpartition(".")
        held_by[layer][own] = header
    for layer, held in held_by.items():
        old = loading.model.modules[layer]
        activation_format = choices.activations_for(held.values())
        new: torch.nn.Module
        if "weight" in held:
            new = QuantizedLinear(old, held["weight"], activation_format)
        else:
            new = experts_class(old)(old, held, activation_format)
        loading.model.model.set_submodule(layer, new)


def _prepare_expert_blocks(model: torch.nn.Module) -> None:
    blocks = [
        block
        for block in model.modules()
        if any(isinstance(child, QuantizedExperts) for child in block.children())
    ]
    for block in blocks:
        if not block._non_persistent_buffers_set:  # Some initialize the stacks from there.
            vars(block)["_is_hf_initialized"] = True
    use_route(child for block in blocks for child in block.children())


def load_model(
    name: str | os.PathLike[str],
    choices: RagtileConfig,
    options: dict[str, Any],
    kind: Any = None,
    *model_args: Any,
) -> Any:
    for option in _REFUSED_OPTIONS:
        if options.pop(option, None) not in (None, False):
            raise TypeError(f"ragtile's from_pretrained does not take {option}")
    adapter = dict(options.pop("adapter_kwargs", None) or {})  # An Auto class has found its base.
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    checkpoint = Checkpoint(name, **hub_options)
    own_classes = checkpoint.config.get("architectures")
    for_new_task = bool(kind and own_classes and kind.__name__ not in own_classes)
    kind, options = configured(checkpoint, options, hub_options, kind)
    state: dict[str, Deferred] = {}
    caching: Caching | None = None
    if (pool := choices.expert_cache) is not None:
        options["device_map"] = cache_device(options.get("device_map"))

    def prepare(model: Any) -> Storage:
        nonlocal caching
        architecture = ModelArchitecture(model, {})
        loading = Loading(checkpoint, architecture, choices, accepts_plain=pool is not None)
        _check_complete(loading, for_new_task=for_new_task)
        storage = loading.storage()
        _replace_modules(loading, choices)
        state.update({key: Deferred(read) for key, read in loading.readers().items()})
        if pool is not None:
            caching = Caching(loading, pool, options["device_map"])
            for key in caching.keys:
                del state[key]
        _prepare_expert_blocks(model)
        fuse_norms(model)
        if options.get("offload_folder") is not None:  # A tied weight needs a file of its own.
            for tied, original in loading.model.ties.items():
                if original in state:
                    state.setdefault(tied, state[original])
        return storage

    options[KEY] = copy.copy(choices)
    options[KEY].prepare = prepare  # A deep copy of the configuration leaves a function alone.
    result = kind.from_pretrained(None, *model_args, state_dict=state, **options)
    model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    if caching is not None:
        caching.fill(model, _release_freed)
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    if path := adapter.pop("_adapter_model_path", None):
        model.load_adapter(os.fspath(path), adapter_kwargs=adapter)
    return result


def _marker(name: Any, options: dict[str, Any]) -> Any:
    """An Auto class has read config.json by now, but `quantization_config=None` erases this."""
    marker = getattr(config := options.get("config"), KEY, None)
    if marker is None and name is not None and isinstance(config, PreTrainedConfig):
        place = {key: options[key] for key in _PLACE_OPTIONS if key in options}
        with contextlib.suppress(OSError):  # With a `config`, the model needs no config.json.
            marker = config.get_config_dict(name, local_files_only=True, **place)[0].get(KEY)
    return marker


def load_if_ours(
    original: Method, kind: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    """No quantizer can do this: transformers picks one by the marker, and reads files itself."""
    name = pretrained_model_name_or_path
    is_asked = isinstance(options.get(KEY), RagtileConfig)
    marker = _marker(name, options)
    is_signed = isinstance(marker, RagtileConfig) or (isinstance(marker, dict) and is_ours(marker))
    # With these options, the caller asks for transformers' loader, which is right or else raises.
    needs_stock = any(options.get(option) not in (None, False) for option in _REFUSED_OPTIONS)
    if name is None or not (is_asked or (is_signed and not needs_stock)):
        return original(kind, name, *args, **options)
    return load_model(name, options.pop(KEY) if is_asked else RagtileConfig(), options, kind, *args)
