"""Decides which of a checkpoint's quantized weights stay quantized, and moves their rows."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ragtile._checkpoints.architecture import Architecture
from ragtile._checkpoints.contents import Weight
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.recipe import Recipe
from ragtile._formats import ROW_FORMATS
from ragtile._quantized import Quantized
from ragtile._rearrange import RowSource, empty, has_square_blocks, row_count, transposed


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
    """

    def __init__(self, recipe: Recipe, format: str, halved: frozenset[str] = frozenset()) -> None:
        self.recipe, self._format, self._halved = recipe, format, halved
        columns = recipe.target_shape(recipe.targets[0])[-1]
        self.held = {n: self._header((*rows.shape, columns)) for n, rows in self.rows().items()}

    def _header(self, shape: tuple[int, ...]) -> Quantized:
        return empty(shape, self._format, "meta")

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
        headers = [self._header(self.recipe.source_shape(name)) for name in names]
        return RowSource(headers, lambda index: self._turned(weights.read(names[index])))

    def is_exact(self, weights: Weights) -> bool:
        source, names = self._source(weights), self.recipe.sources
        return bool(self.held) and all(
            source.can_take(rows, lambda index: weights.global_scale(names[index]))
            for rows in self.rows().values()
        )

    def load(self, name: str, weights: Weights) -> Quantized:
        return self._source(weights).take(self.rows()[name])

    def store(self, held: Sequence[Quantized]) -> dict[str, Quantized]:
        """The sources again, from the weights that modules hold."""
        current = [weight.to("cpu") for weight in held]
        source = RowSource(current, current.__getitem__)
        shapes = {name: self.recipe.source_shape(name) for name in self.recipe.sources}
        places = torch.cat([rows.flatten() for rows in self.rows().values()]).argsort()
        each = places.split([row_count(shape) for shape in shapes.values()])
        return {
            name: self._turned(source.take(rows.view(shape[:-1])))
            for (name, shape), rows in zip(shapes.items(), each, strict=True)
        }


def _route(recipe: Recipe, model: Architecture, weights: Weights) -> Route | str:
    """Or the reason why the recipe's sources must be decoded."""
    formats = {getattr(weights.headers[name], "format", None) for name in recipe.sources}
    if len(formats) > 1:
        return "they are joined to weights in another format"
    format = str(formats.pop())
    if format not in ROW_FORMATS:
        return f"ragtile cannot multiply by {format} weights"
    for target in recipe.targets:
        if model.is_tied(target) or not (model.is_linear(target) or model.is_stack(target)):
            return "they are tied, or are in layers other than linear ones and experts"
        if model.has_codes_read(target):
            return "the model uses weight.data"
    if has_square_blocks(format) or not recipe.source_is_transposed:
        gated = frozenset(name for name in recipe.targets if name.endswith(".gate_up_proj"))
        for halved in dict.fromkeys((frozenset[str](), gated)):
            if (route := Route(recipe, format, halved)).is_exact(weights):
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
