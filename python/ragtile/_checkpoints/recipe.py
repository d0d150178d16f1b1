"""How transformers makes a model's parameters from the tensors that a checkpoint stores."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ragtile._tensor.rearrange import row_count


@dataclass
class ModelFacts:
    """All that transformers' conversions ask of a model. It outlasts the model's plain layers."""

    config: Any
    parameters: Mapping[str, Tensor]

    def get_parameter(self, name: str) -> Tensor:
        return self.parameters[name]


@dataclass(eq=False)
class Recipe:
    """Some stored tensors, the *sources*, and the parameters that they become, the *targets*.

    Most recipes only rename. Others stack experts, split a fused layer, or permute its rows.

    Attributes:
        converter: transformers' `WeightConverter`, or None for one source and one target.
        patterns: for each source, the converter's pattern that it matched.
        shapes: for each source, its shape as stored.
        source_is_transposed: the source is a stack of experts stored as `[E, K, N]`.
        target_is_transposed: the model holds the targets as `[E, K, N]`.
    """

    model: ModelFacts
    targets: list[str]
    converter: Any
    patterns: dict[str, str | None] = field(default_factory=dict)
    shapes: dict[str, torch.Size] = field(default_factory=dict)
    source_is_transposed: bool = False
    target_is_transposed: bool = False

    @property
    def sources(self) -> list[str]:
        return list(self.shapes)

    def convert(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        """The targets, given a tensor for each source."""
        if self.converter is None:
            (tensor,) = tensors
            turns = self.source_is_transposed != self.target_is_transposed
            return {self.targets[0]: tensor.mT.contiguous() if turns else tensor}
        converter = copy.deepcopy(self.converter)
        for (source, pattern), tensor in zip(self.patterns.items(), tensors, strict=True):
            converter.add_tensor(self.targets[0], source, pattern, tensor)
        results = converter.convert(self.targets[0], model=self.model, config=self.model.config)
        return {name: got[0] if isinstance(got, list) else got for name, got in results.items()}

    def source_shape(self, name: str) -> torch.Size:
        """As `[..., N, K]`."""
        return _turned(self.shapes[name], self.source_is_transposed)

    def target_shape(self, name: str) -> torch.Size:
        """As `[..., N, K]`."""
        return _turned(self.model.get_parameter(name).shape, self.target_is_transposed)

    @cached_property
    def moves_rows(self) -> bool:
        return self.rows() is not None

    def rows(self) -> dict[str, Tensor] | None:
        """Which of the sources' rows each target has, as `[..., N]`. None if rows do not survive.

        A conversion can be any code, so this runs it on columns of row numbers. If it only moves
        whole rows, it can be done to quantized weights too.
        """
        sources = [self.source_shape(name) for name in self.shapes]
        targets = {name: self.target_shape(name) for name in self.targets}
        shapes = [*sources, *targets.values()]
        counts = [row_count(shape) for shape in sources]
        if (
            min(map(len, shapes)) < 2
            or len({shape[-1] for shape in shapes}) > 1
            or sum(counts) != sum(map(row_count, targets.values()))
        ):
            return None
        numbers = torch.arange(sum(counts), device="cpu").split(counts)
        columns = [own.view(*shape[:-1], 1) for own, shape in zip(numbers, sources, strict=True)]
        try:
            moved = self.convert(c.mT if self.source_is_transposed else c for c in columns)
        except (RuntimeError, ValueError):  # It needs a row's real length.
            return None
        moved = {name: c.mT if self.target_is_transposed else c for name, c in moved.items()}
        found = {name: (column.shape, column.dtype) for name, column in moved.items()}
        if found != {name: ((*shape[:-1], 1), torch.int64) for name, shape in targets.items()}:
            return None
        return {name: moved[name][..., 0] for name in self.targets}


def _turned(shape: torch.Size, is_transposed: bool) -> torch.Size:
    return torch.Size((*shape[:-2], shape[-1], shape[-2])) if is_transposed else shape
