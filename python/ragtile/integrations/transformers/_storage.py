"""Gives a loaded model's weights the names, shapes and convention of a checkpoint again."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import (
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ragtile._checkpoints.architecture import Architecture
from ragtile._checkpoints.contents import Contents, Weight
from ragtile._checkpoints.convention import Convention
from ragtile._checkpoints.files import Json
from ragtile._checkpoints.recipe import ModelFacts, Recipe
from ragtile._checkpoints.source import Headers, cache_scheme, is_activation_scale
from ragtile._functional.quantize import dequantize
from ragtile._tensor.checks import FLOATS
from ragtile._tensor.holder import Held, QuantizedModule, encoding_of
from ragtile._tensor.quantized import Quantized
from ragtile.integrations.transformers._placement import Route, Weights


def _reverted(
    state: Mapping[str, Tensor], facts: ModelFacts, conversions: Any
) -> dict[str, Tensor]:
    model = SimpleNamespace(
        config=facts.config, get_parameter=facts.get_parameter, _weight_conversions=conversions
    )
    return dict(revert_weight_conversion(model, state))


def sources_of(recipe: Recipe, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the recipe. transformers would guess the names by patterns, and gets some wrong."""
    targets = {name: state[name] for name in recipe.targets}
    if recipe.converter is None:
        (tensor,) = targets.values()
        turns = recipe.source_is_transposed != recipe.target_is_transposed
        return {recipe.sources[0]: tensor.mT if turns else tensor}
    made, by_pattern = _reverted(targets, recipe.model, [recipe.converter]), defaultdict(list)
    if len(made) == len(recipe.sources) == 1:
        return dict(zip(recipe.sources, made.values(), strict=True))
    for name in sorted(made, key=dot_natural_key, reverse=True):
        by_pattern[recipe.converter.rename_source_key(name)[1]].append(made[name])
    return {name: by_pattern[pattern].pop() for name, pattern in recipe.patterns.items()}


def decoded(weight: Weight, dtype: torch.dtype | None) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    return dequantize(weight, dtype if dtype in FLOATS else torch.float32)


def any_quantized(weights: Headers) -> bool:
    return any(isinstance(weight, Quantized) for weight in weights.values())


def _is_quantized_stack(recipe: Recipe, weights: Weights) -> bool:
    """It may have been turned. Once decoded, it is saved the way round that transformers reads."""
    header = weights.headers[recipe.sources[0]]
    return recipe.converter is None and len(header.shape) == 3 and isinstance(header, Quantized)


def _stock_finds(recipe: Recipe, model: Architecture) -> bool:
    renamings = [c for c in model.conversions if isinstance(c, WeightRenaming)]
    converters = [c for c in model.conversions if c not in renamings]
    name, parameters = recipe.sources[0], model.facts.parameters
    found, _ = rename_source_key(
        name, renamings, converters, model.model.base_model_prefix, parameters
    )
    return found in parameters or name in parameters


class Storage:
    """What the model's parameters do not tell about its checkpoint.

    Attributes:
        unused: the tensors that the model has no place for. Their files may go, so they are here.
    """

    # Release 0.2's pickles have none of these.
    unused: Headers = MappingProxyType({})
    _recipes: Sequence[Recipe] = ()
    _ours_alone: Container[Recipe] = ()
    _cache_scheme: Json | None = None

    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        routes: Sequence[Route],
        contents: Contents,
    ) -> None:
        self._routes, self._facts, self._conversions = routes, model.facts, model.conversions
        self._cache_scheme = cache_scheme(contents.checkpoint)
        unused = {
            name: weights.read(name) for name in model.unused if not is_activation_scale(name)
        }
        self.unused = unused | {name: contents.checkpoint.read(name) for name in contents.left_out}
        self._recipes = [
            recipe for recipe in model.recipes if not _is_quantized_stack(recipe, weights)
        ]
        self._ours_alone = {recipe for recipe in self._recipes if not _stock_finds(recipe, model)}

    def convention(self, model: Architecture, headers: Headers) -> Convention:
        config = {"model_type": model.facts.config.model_type}
        return Convention(headers, model, config, "huggingface", self._cache_scheme)

    def plain_sources(self, model: Any, patterns: Sequence[str]) -> dict[str, Weight]:
        """The model's unquantized tensors whose stored names match one of the expressions."""
        state, found = model.state_dict(), dict[str, Weight]()
        for recipe in self._recipes if patterns else ():
            if re.search("|".join(patterns), recipe.sources[0]):
                found |= sources_of(recipe, state)
        return found

    def weights(self, model: Any, given: Mapping[str, Tensor] | None) -> dict[str, Weight]:
        """The checkpoint's weights, with the values of the given state dict or the model's own."""
        state = dict(model.state_dict() if given is None else given)
        if sharded := next((name for name in state if isinstance(state[name], DTensor)), None):
            raise ValueError(
                f"{sharded} is sharded; gather a full state, and pass it as state_dict"
            )
        rest = remove_tied_weights_from_state_dict(dict(state), model).keys()
        for name, tensor in state.items():
            if tensor.is_meta:
                state[name] = load_offloaded_parameter(model, name)

        stored: dict[str, Weight] = {}
        gone: list[str] = []
        for route in self._routes:
            if any(f"{name}_data" in state for name in route.held):
                stored |= route.store([_pop(state, *item) for item in route.held.items()])
            elif not state.keys() >= set(route.recipe.targets):
                gone += route.held
        # The caller may leave layers out, but codes under another name could never be read.
        if gone and (given is None or any(name.endswith("_data") for name in state)):
            raise ValueError(f"the model cannot be saved, because its quantized {gone[0]} is gone")

        is_quantized = bool(stored)
        for recipe in self._recipes:
            # A model with nothing quantized has to load without ragtile.
            keeps_names = is_quantized or recipe not in self._ours_alone
            if keeps_names and all(name in state for name in recipe.targets):
                stored |= sources_of(recipe, state)
                for name in recipe.targets:
                    del state[name]
        others = {name: tensor for name, tensor in state.items() if name in rest}
        stored |= _reverted(others, self._facts, self._conversions)
        unused = self.unused.items()
        return {n: w if is_quantized else decoded(w, model.dtype) for n, w in unused} | stored


def storage_of(model: Any) -> Storage | None:
    """A dequantized model has no quantizer to hold it."""
    found = getattr(getattr(model, "hf_quantizer", model), "_storage", None)
    return found if isinstance(found, Storage) else None


def _pop(state: dict[str, Tensor], name: str, header: Quantized) -> Quantized:
    for key, part in QuantizedModule.state_of(name, header).items():
        if part is not None and (key not in state or state[key].shape != part.shape):
            raise ValueError(f"the model cannot be saved without a {key} of {list(part.shape)}")
    data, scales = (state.pop(f"{name}_{part}") for part in ("data", "scales"))
    global_scale = state.pop(f"{name}_global_scale", None)
    return Held(encoding_of(header), data, scales, global_scale).typed()
