"""Decides which of a checkpoint's quantized weights stay quantized, and moves their rows."""

import functools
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
from ragtile._tensor.stacking import empty_stack, layout_of, regrouped


class Weights(Protocol):
    """A checkpoint as it is, or as it will be once it is quantized."""

    @property
    def headers(self) -> Mapping[str, Weight]: ...

    def read(self, name: str) -> Weight: ...

    def read_stack(self, names: Sequence[str], device: torch.device) -> Quantized:
        """The matrices of quantized weights that have one layout, as `[matrices, N, K]`."""

    def global_scale_ids(self, names: Sequence[str]) -> Tensor:
        """A number for each matrix of such NVFP4 weights, which is equal if its global scale is."""


class Route:
    """Between a recipe's quantized sources and the weights that modules hold for its targets.

    Attributes:
        held: those weights, on the meta device.
        is_exact: whether they can hold all the sources' values.
    """

    def __init__(self, recipe: Recipe, weights: Weights, halved: frozenset[str]) -> None:
        self.recipe, self._halved = recipe, halved
        headers = [weights.headers[name] for name in recipe.sources]
        # Thousands of experts are then planned, and read, as one weight.
        distinct = {id(header): header for header in headers}
        self._is_stack = len(set(map(layout_of, distinct.values()))) == 1
        if self._is_stack:
            self._sources = [in_default_layout(self._turned(headers[0]))] * len(headers)
            source = RowSource([empty_stack(self._sources[0], len(headers), "meta")])
            groups = [recipe.sources]
        else:
            self._sources = [in_default_layout(self._turned(header)) for header in headers]
            source, groups = RowSource(self._sources), [[name] for name in recipe.sources]

        @functools.cache
        def scale_ids(index: int) -> Tensor:
            return weights.global_scale_ids(groups[index])

        found = {name: source.header_for(rows, scale_ids) for name, rows in self.rows().items()}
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

    def _whole_sources(self, rows: Tensor) -> list[str] | None:
        """The sources that these rows are, one after another, if they are so."""
        count, names = row_count(self._sources[0].shape), self.recipe.sources
        if not (self._is_stack and count) or rows.numel() % count:
            return None
        runs = rows.reshape(-1, count)
        indices = runs[:, :1] // count
        is_whole = runs.equal(indices * count + torch.arange(count, device="cpu"))
        return [names[index] for index in indices.flatten().tolist()] if is_whole else None

    def load(self, name: str, weights: Weights, device: torch.device) -> Quantized:
        rows, header, names = self.rows()[name], self.held[name], self.recipe.sources
        if whole := self._whole_sources(rows):
            stack = self._turned(weights.read_stack(whole, device))
            return regrouped(in_default_layout(stack), header)

        def read(index: int) -> Quantized:
            return self._turned(weights.read(names[index]))

        return RowSource(self._sources).take(rows, header, read).to(device)

    def store(self, held: Sequence[Quantized]) -> dict[str, Quantized]:
        """The sources again, from the weights that modules hold."""
        current = [weight.to("cpu") for weight in held]
        source, read = RowSource(current), current.__getitem__
        places = torch.cat([rows.flatten() for rows in self.rows().values()]).argsort()
        each = places.split([row_count(header.shape) for header in self._sources])
        return {
            name: self._turned(source.take(rows.view(own.shape[:-1]), source.widened(own), read))
            for name, own, rows in zip(self.recipe.sources, self._sources, each, strict=True)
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
