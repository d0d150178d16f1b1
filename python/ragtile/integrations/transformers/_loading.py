"""Feeds a checkpoint to transformers' loader, one tensor at a time."""

import copy
import ctypes
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ragtile._checkpoints.architecture import Architecture, has_dense_input, used_by
from ragtile._checkpoints.contents import Contents
from ragtile._checkpoints.convention import writer_for
from ragtile._checkpoints.files import open_checkpoint
from ragtile._checkpoints.markers import KEY
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.recipe import Recipe
from ragtile._checkpoints.refusal import REFUSAL_KEY
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.source import Source, is_activation_scale, is_cache_scale
from ragtile._checkpoints.weights import WeightQuantizer
from ragtile._functional.machine import runs_on_gpu
from ragtile._tensor.checks import check_takes_activations
from ragtile._tensor.quantized import Quantized
from ragtile.integrations.transformers import _modules, _quantizer  # noqa: F401
from ragtile.integrations.transformers._completeness import check_complete
from ragtile.integrations.transformers._configuration import configured
from ragtile.integrations.transformers._options import RagtileConfig
from ragtile.integrations.transformers._placement import Route, Weights, place
from ragtile.integrations.transformers._storage import Storage, any_quantized, decoded
from ragtile.integrations.transformers._wrapping import Method
from ragtile.nn import QuantizedModule

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
_REFUSED_OPTIONS = (
    *(KEY, "state_dict", "key_mapping", "variant", "ignore_mismatched_sizes"),
    *("tp_plan", "tp_size", "device_mesh", "distributed_config"),
)


class _Deferred:
    """transformers indexes each stored tensor, and then moves and casts it."""

    def __init__(self, read: Callable[[torch.dtype | None], Tensor]) -> None:
        self._read = read

    def __getitem__(self, _: object) -> "_Deferred":
        return self

    def to(self, device: torch.device, dtype: torch.dtype | None) -> Tensor:
        tensor = self._read(dtype).to(device)
        # Reading leaves freed buffers between the weights, and glibc would keep them resident.
        ctypes.CDLL(None).malloc_trim(0)
        return tensor


class _Loader:
    """Attributes:
    tensors: the state dict for transformers, under the model's own names. `prepare` fills it.
    """

    def __init__(self, contents: Contents, *, uses_disk: bool, for_new_task: bool) -> None:
        self._for_new_task = for_new_task
        self._contents, self._uses_disk = contents, uses_disk
        self._parts: dict[str, Tensor | None] = {}
        self.tensors: dict[str, _Deferred] = {}

    def prepare(self, model: Any, choices: RagtileConfig) -> Storage:
        self._weights = weights = _weights_for(model, self._contents, choices)
        architecture = Architecture(model, weights.headers)
        routes, reasons = place(architecture, weights)
        check_complete(architecture, weights, routes, for_new_task=self._for_new_task)
        _warn_of_decoding(reasons)
        storage = Storage(architecture, weights, routes, self._contents)
        if routes:
            plain = {n: torch.empty(weights.headers[n].shape, device="meta") for n in reasons}
            headers = {n: weights.headers[n] for n in architecture.recipe_of} | plain
            headers |= {name: weight.to("meta") for name, weight in storage.unused.items()}
            choices.mark(storage.convention(architecture, headers))
        _replace_modules(architecture, routes, choices.activation_format)

        routed = {route.recipe for route in routes}
        for recipe in architecture.recipes:
            for target in () if recipe in routed else recipe.targets:
                self.tensors[target] = _Deferred(partial(self._plain, recipe, target))
        for route in routes:
            for name, header in route.held.items():
                for key, part in QuantizedModule.state_of(name, header).items():
                    if part is not None:
                        self.tensors[key] = _Deferred(partial(self._part, route, name, key))
        for name, reported in architecture.unused.items():  # transformers logs these, unread.
            if not (is_activation_scale(name) or is_cache_scale(name)):
                self.tensors[reported] = _Deferred(partial(decoded, weights.headers[name]))
        # A tied weight that is offloaded to disk needs a file of its own.
        for tied, original in model.all_tied_weights_keys.items() if self._uses_disk else ():
            if original in self.tensors:
                self.tensors.setdefault(tied, self.tensors[original])
        return storage

    def _plain(self, recipe: Recipe, target: str, dtype: torch.dtype | None) -> Tensor:
        sources = (decoded(self._weights.read(name), dtype) for name in recipe.sources)
        tensor = recipe.convert(sources)[target]
        # A view would keep all of a fused layer in memory.
        return tensor.to(dtype=dtype, copy=len(recipe.targets) > 1)

    def _part(self, route: Route, name: str, key: str, _: object) -> Tensor:
        """transformers asks for a weight's parts one after another."""
        if key not in self._parts:
            self._parts = QuantizedModule.state_of(name, route.load(name, self._weights))
        part = self._parts.pop(key)
        assert part is not None
        return part


def _warn_of_decoding(reasons: dict[str, str]) -> None:
    names_for = defaultdict(list)
    for name, reason in reasons.items():
        names_for[reason].append(name)
    for reason, names in names_for.items():
        warnings.warn(
            f"{len(names)} quantized weights, such as {names[0]}, are decoded as they load and do "
            f"not run on ragtile, because {reason}",
            stacklevel=1,
        )


def _replace_modules(
    architecture: Architecture, routes: Sequence[Route], activation_format: str | None
) -> None:
    held_by: dict[str, dict[str, Quantized]] = defaultdict(dict)
    for route in routes:
        for name, header in route.held.items():
            check_takes_activations(name, header.format, activation_format)
            layer, _, own = name.rpartition(".")
            held_by[layer][own] = header
    for layer, held in held_by.items():
        old = architecture.modules[layer]
        new: torch.nn.Module
        if "weight" in held:
            new = _modules.QuantizedLinear(old, held["weight"], activation_format)
        elif has_dense_input(old):
            new = _modules.QuantizedDenseExperts(old, held, activation_format)
        else:
            new = _modules.QuantizedExperts(old, held, activation_format)
        architecture.model.set_submodule(layer, new)
        parent: Any = architecture.modules[layer_of(layer)]
        if "weight" not in held and not parent._non_persistent_buffers_set:
            parent._is_hf_initialized = True  # Some models initialize the stacks from there.


def _weights_for(model: Any, contents: Contents, choices: RagtileConfig) -> Weights:
    contents.check(partial(used_by, model))
    if (format := choices.format) is None:
        if any_quantized(contents.headers):
            return contents
        raise ValueError(
            f"{contents.checkpoint.path} has no quantized weights; to quantize it while it loads, "
            "give a format, such as format='nvfp4'"
        )
    source = Source(contents, format)
    writer, architecture = writer_for(format, "huggingface"), Architecture(model, source.headers)
    selection = Selection(source, architecture, format, writer, choices.include, choices.exclude)
    device = torch.device("cuda" if runs_on_gpu() else "cpu")
    return WeightQuantizer(source, selection, format, choices.method, {}, device)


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
    with open_checkpoint(name, **hub_options) as checkpoint:
        own_classes = checkpoint.config.get("architectures")
        for_new_task = bool(kind and own_classes and kind.__name__ not in own_classes)
        kind, options = configured(checkpoint, options, hub_options, kind)
        uses_disk = options.get("offload_folder") is not None
        loader = _Loader(
            Contents(checkpoint, strict=False), uses_disk=uses_disk, for_new_task=for_new_task
        )
        options[KEY] = copy.copy(choices)
        # transformers makes deep copies of the configuration, which leave a plain function alone.
        options[KEY].prepare = lambda model, marked: loader.prepare(model, marked)
        result = kind.from_pretrained(None, *model_args, state_dict=loader.tensors, **options)
    model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    if path := adapter.pop("_adapter_model_path", None):
        model.load_adapter(os.fspath(path), adapter_kwargs=adapter)
    return result


def load_if_ours(
    original: Method, kind: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    """No quantizer can do this: transformers picks one by the marker, and reads files itself."""
    name = pretrained_model_name_or_path
    is_asked = isinstance(options.get(KEY), RagtileConfig)
    # An Auto class has read the configuration by now.
    is_refused = "ragtile" in str(getattr(options.get("config"), REFUSAL_KEY, ""))
    if name is None or not (is_asked or is_refused):
        return original(kind, name, *args, **options)
    return load_model(name, options.pop(KEY) if is_asked else RagtileConfig(), options, kind, *args)
