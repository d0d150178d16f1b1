"""Decides which of a checkpoint's quantized weights stay quantized, and moves their rows."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ragtile._checkpoints.model import Architecture, Recipe
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.readers.contents import Weight
from ragtile._tensor.quantized import Quantized
from ragtile._tensor.rearrange import (
    RowSource,
    can_transpose,
    in_default_layout,
    row_count,
    transposed,
)


class Weights(Protocol):
    """A checkpoint as it is, or as it will be once it is quantized."""

    @property
    def headers(self) -> Mapping[str, Weight]: ...

    def read(self, name: str) -> Weight: ...

    def global_scale(self, name: str) -> Tensor: ...


class Route:
    """Between a recipe's quantized sources and the weights that modules hold for its targets.

    Attributes:
        held: those weights, on the meta device.
        is_exact: whether they can hold all the sources' values.
    """

    def __init__(self, recipe: Recipe, weights: Weights, halved: frozenset[str]) -> None:
        self.recipe, self._halved = recipe, halved
        names = recipe.sources
        self._sources = [in_default_layout(self._turned(weights.headers[name])) for name in names]
        source = self._source(weights)
        found = {
            name: source.header_for(rows, lambda index: weights.global_scale(names[index]))
            for name, rows in self.rows().items()
        }
        self.held = {name: header for name, header in found.items() if header is not None}
        self.is_exact = 0 < len(self.held) == len(found)

    def _turned(self, weight: Weight) -> Quantized:
        assert isinstance(weight, Quantized)
        return transposed(weight) if self.recipe.source_is_transposed else weight

    def rows(self) -> dict[str, Tensor]:
        """Found anew for each use, because a large model has a billion rows."""
        found: dict[str, Tensor] = {}
        for target, rows in (self.recipe.rows() or {}).items():
            if target in self._halved:
                halves = (f"{layer_of(target)}.{half}" for half in ("gate_proj", "up_proj"))
                found |= dict(zip(halves, rows.chunk(2, -1), strict=True))
            else:
                found[target] = rows
        return found

    def _source(self, weights: Weights) -> RowSource:
        names = self.recipe.sources
        return RowSource(self._sources, lambda index: self._turned(weights.read(names[index])))

    def load(self, name: str, weights: Weights) -> Quantized:
        return self._source(weights).take(self.rows()[name], self.held[name])

    def store(self, held: Sequence[Quantized]) -> dict[str, Quantized]:
        """The sources again, from the weights that modules hold."""
        current = [weight.to("cpu") for weight in held]
        source = RowSource(current, current.__getitem__)
        places = torch.cat([rows.flatten() for rows in self.rows().values()]).argsort()
        each = places.split([row_count(header.shape) for header in self._sources])
        return {
            name: self._turned(source.take(rows.view(header.shape[:-1]), source.widened(header)))
            for name, header, rows in zip(self.recipe.sources, self._sources, each, strict=True)
        }


def _route(recipe: Recipe, model: Architecture, weights: Weights) -> Route | str:
    """Or the reason why the recipe's sources must be decoded."""
    headers = [weights.headers[name] for name in recipe.sources]
    if len({getattr(header, "format", None) for header in headers}) > 1:
        return "they are joined to weights in another format"
    for target in recipe.targets:
        if model.is_tied(target) or not (model.is_linear(target) or model.is_stack(target)):
            return "they are tied, or are in layers other than linear ones and experts"
        if obstacle := model.obstacle(target):
            return obstacle
    can_turn = all(isinstance(q, Quantized) and can_transpose(q) for q in headers)
    if can_turn or not recipe.source_is_transposed:
        gated = frozenset(name for name in recipe.targets if name.endswith(".gate_up_proj"))
        for halved in dict.fromkeys((frozenset[str](), gated)):
            if (route := Route(recipe, weights, halved)).is_exact:
                return route
    return "the model rearranges them across their blocks"


def place(model: Architecture, weights: Weights) -> tuple[list[Route], dict[str, str]]:
    """The weights that stay quantized, and for each other quantized source the reason."""
    outcomes = {
        recipe: _route(recipe, model, weights)
        for recipe in model.recipes
        if any(isinstance(weights.headers[name], Quantized) for name in recipe.sources)
    }
    routed = {t for r, outcome in outcomes.items() if isinstance(outcome, Route) for t in r.targets}
    for recipe, outcome in outcomes.items():
        beside = itertools.chain.from_iterable(map(model.stacks_beside, recipe.targets))
        if isinstance(outcome, Route) and not routed.issuperset(beside):
            outcomes[recipe] = "the other weights of their experts are not quantized"
    routes = [outcome for outcome in outcomes.values() if isinstance(outcome, Route)]
    reasons = {
        name: outcome
        for recipe, outcome in outcomes.items()
        for name in recipe.sources
        if isinstance(outcome, str) and isinstance(weights.headers[name], Quantized)
    }
    return routes, reasons
