"""Gives a loaded model's weights the names, shapes and convention of a checkpoint again."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ragtile._checkpoints.convention import Convention
from ragtile._checkpoints.files.layout import Json
from ragtile._checkpoints.misreadings import evenly_scaled
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.placement import Route, Weights
from ragtile._checkpoints.readers.contents import Contents, Headers, Weight
from ragtile._checkpoints.source import (
    cache_scheme,
    decoded,
    is_activation_scale,
    is_quantized_stack,
)
from ragtile._tensor.distributed import is_dtensor
from ragtile._tensor.holder import Held, QuantizedModule, encoding_of, part_names
from ragtile._tensor.quantized import Quantized
from ragtile._tensor.rearrange import empty


def any_quantized(weights: Headers) -> bool:
    return any(isinstance(weight, Quantized) for weight in weights.values())


def _pop(state: dict[str, Tensor], name: str, header: Quantized) -> Quantized:
    for key, part in QuantizedModule.state_of(name, header).items():
        if part is not None and (key not in state or state[key].shape != part.shape):
            raise ValueError(f"the model cannot be saved without a {key} of {list(part.shape)}")
        if part is not None and state[key].dtype != part.dtype:
            raise TypeError(f"{key} was cast, but it must hold a weight's bits as {part.dtype}")
    encoding = encoding_of(header)
    data, scales, extra = (f"{name}_{part}" for part in part_names(encoding))
    return Held(encoding, state.pop(data), state.pop(scales), state.pop(extra, None)).typed()


def _apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage()
        is_alone = tensor.nbytes == memory.nbytes() and memory.data_ptr() not in seen
        result[name] = tensor if is_alone else tensor.clone()
        seen.add(memory.data_ptr())
    return result


class Storage:
    """What a model's parameters do not tell about its checkpoint. `Loading.storage` makes it.

    It keeps the tensors that the model has no place for, because their files may go.

    Attributes:
        entries: what the model's config.json needs as it was loaded, for `with_entries`.
    """

    def __init__(
        self, model: Architecture, weights: Weights, routes: Sequence[Route], contents: Contents
    ) -> None:
        self._routes, self._revert_others = routes, model.revert_others
        self._recipes = [r for r in model.recipes if not is_quantized_stack(r, weights.headers)]
        self._cache_scheme = cache_scheme(contents.checkpoint)
        self._unused = {n: weights.read(n) for n in model.unused if not is_activation_scale(n)}
        self._unused |= {name: contents.checkpoint.read(name) for name in contents.left_out}
        self.entries: Json = {}
        if routes:
            routed = {name for route in routes for name in route.recipe.sources}
            headers = {name: weight.to("meta") for name, weight in self._unused.items()}
            for name in model.recipe_of:
                own = weights.headers[name]
                headers[name] = own if name in routed else torch.empty(own.shape, device="meta")
            convention = Convention(headers, model, model.model_type, self._cache_scheme)
            self.entries = convention.config_entries()

    def change_formats(self, formats: Mapping[str, str]) -> None:
        """These linear layers' weights, by their names in the model, are now held so."""
        for recipe in self._recipes:
            if format := formats.get(recipe.targets[0]):
                headers = {n: empty(shape, format, "meta") for n, shape in recipe.shapes.items()}
                weights: Any = SimpleNamespace(
                    headers=headers, global_scale_ids=lambda names: torch.zeros(len(names))
                )
                others = (route for route in self._routes if route.recipe is not recipe)
                self._routes = [*others, Route(recipe, weights, frozenset())]

    def find(self, state: Mapping[str, Tensor], pattern: str) -> dict[str, Weight]:
        """The unused tensors, and a state dict's plain ones, whose stored names match `pattern`."""
        found = {name: weight for name, weight in self._unused.items() if re.search(pattern, name)}
        for recipe in self._recipes:
            if re.search(pattern, recipe.sources[0]) and state.keys() >= set(recipe.targets):
                found |= recipe.revert(state)
        return found

    def _take_quantized(self, state: dict[str, Tensor], is_whole: bool) -> dict[str, Weight]:
        stored: dict[str, Weight] = {}
        gone: list[str] = []
        for route in self._routes:
            if any(f"{name}_data" in state for name in route.held):
                stored |= route.store([_pop(state, *item) for item in route.held.items()])
            elif not state.keys() >= set(route.recipe.targets):
                gone += route.held
        # The caller may leave layers out, but codes under another name could never be read.
        if gone and (is_whole or any(name.endswith("_data") for name in state)):
            raise ValueError(f"the model cannot be saved, because its quantized {gone[0]} is gone")
        return stored

    def pack(
        self,
        state: Mapping[str, Tensor],
        describe: Callable[[Headers], Architecture],
        dtype: torch.dtype,
        *,
        tied: Container[str] = (),
        is_whole: bool = True,
    ) -> tuple[dict[str, Tensor], Json]:
        """The tensors to store for a state dict, and the entries of their config.json.

        The convention is chosen anew, because layers may have been decoded since they loaded.

        Args:
            describe: gives the model as it is now, but with plain modules.
            dtype: if nothing in the state is quantized, the unused tensors are decoded to this.
            tied: the entries that repeat others. They are stored only if they were before.
            is_whole: if false, the state may lack some layers.
        """
        if sharded := next((name for name in state if is_dtensor(state[name])), None):
            raise ValueError(
                f"{sharded} is sharded; gather a full state, and pass it as state_dict"
            )
        rest = dict(state)
        stored = self._take_quantized(rest, is_whole)
        is_quantized = bool(stored)
        for recipe in self._recipes:
            # A model with nothing quantized has to load without ragtile.
            if (is_quantized or not recipe.is_foreign) and all(n in rest for n in recipe.targets):
                stored |= recipe.revert({name: rest.pop(name) for name in recipe.targets})
        stored |= self._revert_others({n: tensor for n, tensor in rest.items() if n not in tied})
        weights = self._unused | stored
        if not is_quantized:
            return _apart({name: decoded(weight, dtype) for name, weight in weights.items()}), {}
        model = describe({name: weight.to("meta") for name, weight in weights.items()})
        even = evenly_scaled(weights)
        convention = Convention(model.headers, model, model.model_type, self._cache_scheme, even)
        tensors = {n: t for item in weights.items() for n, t in convention.pack(*item).items()}
        return _apart(tensors), convention.config_entries()
