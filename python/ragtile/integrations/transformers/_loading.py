"""Feeds a checkpoint to transformers' loader, one tensor at a time."""

import ctypes
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ragtile._checkpoints.architecture import Architecture, has_dense_input
from ragtile._checkpoints.contents import Contents
from ragtile._checkpoints.convention import writer_for
from ragtile._checkpoints.files import open_checkpoint
from ragtile._checkpoints.markers import KEY
from ragtile._checkpoints.recipe import Recipe
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.source import Source, is_activation_scale
from ragtile._checkpoints.weights import WeightQuantizer
from ragtile._functional.machine import runs_on_gpu
from ragtile._functional.quantize import dequantize
from ragtile._tensor.checks import (
    check_activation_format,
    check_choice,
    check_method,
    check_takes_activations,
)
from ragtile._tensor.formats import FORMATS
from ragtile._tensor.holder import held_parts
from ragtile._tensor.quantized import Quantized
from ragtile.integrations.transformers import _modules
from ragtile.integrations.transformers._configuration import configured
from ragtile.integrations.transformers._placement import Route, Weights, place
from ragtile.integrations.transformers._quantizer import RagtileConfig
from ragtile.integrations.transformers._saving import Storage

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
_REFUSED_OPTIONS = (
    *(KEY, "state_dict", "key_mapping", "variant", "ignore_mismatched_sizes"),
    *("tp_plan", "tp_size", "device_mesh", "distributed_config"),
)


class _Deferred:
    """transformers indexes each stored tensor, and then moves and casts it."""

    def __init__(self, read: Callable[[], Tensor], *, may_cast: bool) -> None:
        self._read, self._may_cast = read, may_cast

    def __getitem__(self, _: object) -> "_Deferred":
        return self

    def to(self, device: torch.device, dtype: torch.dtype | None) -> Tensor:
        tensor = self._read().to(device, dtype if self._may_cast else None)
        # Reading leaves freed buffers between the weights, and glibc would keep them resident.
        ctypes.CDLL(None).malloc_trim(0)
        return tensor


class _Loader:
    """Attributes:
    tensors: the state dict for transformers, under the model's own names. `prepare` fills it.
    """

    def __init__(
        self,
        weights_for: Callable[[Any], Weights],
        activation_format: str | None,
        *,
        uses_disk: bool,
    ) -> None:
        self._activation_format = activation_format
        self._weights_for, self._uses_disk = weights_for, uses_disk
        self._parts: dict[str, Tensor | None] = {}
        self.tensors: dict[str, _Deferred] = {}

    def prepare(self, model: Any) -> Storage:
        self._weights = weights = self._weights_for(model)
        architecture = Architecture(model, weights.headers)
        _check_complete(architecture, weights)
        routes, reasons = place(architecture, weights)
        _warn_of_decoding(reasons)
        storage = Storage(architecture, weights.headers, routes)
        _replace_modules(architecture, routes, self._activation_format)

        routed = {route.recipe for route in routes}
        for recipe in architecture.recipes:
            for target in () if recipe in routed else recipe.targets:
                self.tensors[target] = _Deferred(
                    partial(self._plain, recipe, target), may_cast=True
                )
        for route in routes:
            for name, header in route.held.items():
                for key, part in held_parts(name, header).items():
                    if part is not None:
                        read = partial(self._part, route, name, key)
                        self.tensors[key] = _Deferred(read, may_cast=False)
        for name, reported in architecture.unused.items():
            if not is_activation_scale(name):
                self.tensors[reported] = _Deferred(partial(self._decoded, name), may_cast=True)
        # A tied weight that is offloaded to disk needs a file of its own.
        for tied, original in model.all_tied_weights_keys.items() if self._uses_disk else ():
            if original in self.tensors:
                self.tensors.setdefault(tied, self.tensors[original])
        return storage

    def _decoded(self, name: str) -> Tensor:
        weight = self._weights.read(name)
        return dequantize(weight, torch.float32) if isinstance(weight, Quantized) else weight

    def _plain(self, recipe: Recipe, target: str) -> Tensor:
        tensor = recipe.convert(map(self._decoded, recipe.sources))[target]
        # A view would keep all of a fused layer in memory.
        return tensor.clone() if len(recipe.targets) > 1 else tensor

    def _part(self, route: Route, name: str, key: str) -> Tensor:
        """transformers asks for a weight's parts one after another."""
        if key not in self._parts:
            self._parts = held_parts(name, route.load(name, self._weights))
        part = self._parts.pop(key)
        assert part is not None
        return part


def _check_complete(architecture: Architecture, weights: Weights) -> None:
    """transformers would leave such a layer random, and only log it."""
    strays = [name for name in architecture.unused if isinstance(weights.headers[name], Quantized)]
    for name in architecture.facts.parameters if strays else ():
        is_layer = architecture.is_linear(name) or architecture.is_stack(name)
        if is_layer and name not in architecture.filled and not architecture.is_tied(name):
            raise ValueError(
                f"the checkpoint has nothing for {name}, and {type(architecture.model).__name__} "
                f"has no place for its quantized {strays[0]}"
            )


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


def _check_filled(architecture: Architecture, layer: str) -> None:
    """transformers will not initialize this layer."""
    for name, _ in architecture.modules[layer].named_parameters(layer, recurse=False):
        if name not in architecture.filled and not architecture.is_tied(name):
            raise ValueError(f"the checkpoint has nothing for {name}")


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
        _check_filled(architecture, layer)
        architecture.model.set_submodule(layer, new)
        parent_name = layer.rpartition(".")[0]
        parent: Any = architecture.modules[parent_name]
        if "weight" not in held and not parent._non_persistent_buffers_set:
            _check_filled(architecture, parent_name)
            parent._is_hf_initialized = True  # Some models initialize the stacks from there.


def _quantizing(
    source: Source,
    format: str,
    method: str,
    include: Sequence[str],
    exclude: Sequence[str],
    model: Any,
) -> Weights:
    writer, architecture = writer_for(format, "huggingface"), Architecture(model, source.headers)
    selection = Selection(source, architecture, format, writer, include, exclude)
    device = torch.device("cuda" if runs_on_gpu() else "cpu")
    return WeightQuantizer(source, selection, format, method, {}, device)


def _weights_for(
    contents: Contents,
    format: str | None,
    method: str,
    include: Sequence[str],
    exclude: Sequence[str],
) -> Callable[[Any], Weights]:
    if format is not None:
        include, exclude = (
            [each] if isinstance(each, str) else each for each in (include, exclude)
        )
        return partial(_quantizing, Source(contents, format), format, method, include, exclude)
    if not any(isinstance(header, Quantized) for header in contents.headers.values()):
        raise ValueError(
            f"{contents.checkpoint.path} has no quantized weights; to quantize it while it loads, "
            "give a format, such as format='nvfp4'"
        )
    return lambda _: contents


def load_model(
    name: str | os.PathLike[str],
    format: str | None,
    method: str,
    include: Sequence[str],
    exclude: Sequence[str],
    activation_format: str | None,
    options: dict[str, Any],
) -> Any:
    check_activation_format(activation_format)
    if format is not None:
        check_choice("format", format, FORMATS)
        check_method("method", method, format)
    elif method != "nearest":
        raise ValueError(f"method is {method!r}; it chooses how to quantize, so it needs a format")
    elif include or exclude:
        raise ValueError("include and exclude choose what to quantize, so they need a format")
    for option in _REFUSED_OPTIONS:
        if option in options:
            raise TypeError(f"ragtile's from_pretrained does not take {option}")
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    with open_checkpoint(name, **hub_options) as checkpoint:
        weights_for = _weights_for(Contents(checkpoint), format, method, include, exclude)
        uses_disk = options.get("offload_folder") is not None
        loader = _Loader(weights_for, activation_format, uses_disk=uses_disk)
        kind, options = configured(checkpoint, options)
        options[KEY] = RagtileConfig(loader.prepare)
        result = kind.from_pretrained(None, state_dict=loader.tensors, **options)
    model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    return result
