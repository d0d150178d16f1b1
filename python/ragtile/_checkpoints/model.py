"""What the converter and the loader ask about a model. An integration gives the answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.readers.contents import Headers
from ragtile._tensor.quantized import Quantized
from ragtile._tensor.rearrange import row_count


@dataclass(eq=False)
class Recipe:
    """Some stored tensors, the *sources*, and the parameters that they become, the *targets*.

    This class renames one tensor. A subclass may stack experts, split a layer or permute its rows.

    Attributes:
        parameters: all of the model's, on the meta device.
        shapes: for each source, its shape as stored.
        source_is_transposed: the source is a stack of experts stored as `[E, K, N]`.
        target_is_transposed: the model holds the targets as `[E, K, N]`.
        joins_layers: the sources are different layers, such as gate and up.
        is_foreign: the model's own library would not find the sources under these names.
    """

    parameters: Mapping[str, Tensor]
    targets: list[str]
    shapes: dict[str, torch.Size] = field(default_factory=dict)
    source_is_transposed: bool = False
    target_is_transposed: bool = False
    joins_layers: bool = False
    is_foreign: bool = False

    @property
    def sources(self) -> list[str]:
        """Their names, in order."""
        return list(self.shapes)

    @property
    def only_renames(self) -> bool:
        """It may also transpose a stack."""
        return True

    def convert(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        """The targets, given a tensor for each source."""
        (tensor,) = tensors
        turns = self.source_is_transposed != self.target_is_transposed
        return {self.targets[0]: tensor.mT.contiguous() if turns else tensor}

    def revert(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The sources, given a state dict that has the targets."""
        tensor, turns = (
            state[self.targets[0]],
            self.source_is_transposed != self.target_is_transposed,
        )
        return {self.sources[0]: tensor.mT if turns else tensor}

    def source_shape(self, name: str) -> torch.Size:
        """As `[..., N, K]`."""
        return _turned(self.shapes[name], self.source_is_transposed)

    @cached_property
    def moves_rows(self) -> bool:
        """Whether `rows` finds them."""
        return self.rows() is not None

    def rows(self) -> dict[str, Tensor] | None:
        """Which of the sources' rows each target has, as `[..., N]`. None if rows do not survive.

        A conversion can be any code, so this runs it on columns of row numbers. If it only moves
        whole rows, it can be done to quantized weights too.
        """
        sources = [self.source_shape(name) for name in self.shapes]
        targets = {
            name: _turned(self.parameters[name].shape, self.target_is_transposed)
            for name in self.targets
        }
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


class Architecture(ABC):
    """How the stored tensors with these headers fit a model, which has its plain modules.

    A subclass is made from the same two arguments, and sets the attributes.

    Attributes:
        recipes: one for each set of stored tensors that the model uses.
        unused: for each stored tensor that the model has no place for, the name to report.
        ties: for each parameter that shares another's values, that other.
        model_type: as in config.json.
        has_plain_experts: they have no biases, and their gate rows come before their up rows.
        revert_others: gives stored names to parameters that no recipe makes. It must pickle.
        joined: the sets of stored tensors that transformers' own loader joins or splits.
    """

    recipes: list[Recipe]
    unused: dict[str, str]
    ties: Mapping[str, str]
    model_type: str
    has_plain_experts: bool
    revert_others: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
    joined: list[list[str]]

    def __init__(self, model: nn.Module, headers: Headers) -> None:
        self.model, self.headers, self.parameters = model, headers, model.state_dict()
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))

    def with_headers(self, headers: Headers) -> Self:
        """The same model, for other stored tensors."""
        return type(self)(self.model, headers)

    @cached_property
    def recipe_of(self) -> dict[str, Recipe]:
        """For each stored tensor that the model uses, its recipe."""
        return {name: recipe for recipe in self.recipes for name in recipe.shapes}

    def holder(self, parameter: str) -> nn.Module:
        """The module that has this parameter."""
        return self.modules[layer_of(parameter)]

    def is_stack(self, parameter: str) -> bool:
        """Whether it has a matrix for each expert."""
        return parameter in self.stacks_beside(parameter)

    def is_tied(self, parameter: str) -> bool:
        """Whether it shares its values with another."""
        return parameter in self.ties or parameter in self.ties.values()

    @abstractmethod
    def used(self, names: Collection[str]) -> list[str]:
        """Those of these stored names that the model has a place for."""

    @abstractmethod
    def stacks_beside(self, parameter: str) -> list[str]:
        """Both stacks of the module that holds this parameter, if it is a layer of experts."""

    @abstractmethod
    def is_linear(self, parameter: str) -> bool:
        """Whether it is the `[N, K]` weight of a layer that only multiplies by it."""

    @abstractmethod
    def is_output_head(self, parameter: str) -> bool:
        """Whether its layer gives the logits."""

    @abstractmethod
    def is_read_by_expert(self, parameter: str) -> bool:
        """Whether readers of compressed-tensors take this stack only as layers."""

    @abstractmethod
    def obstacle(self, parameter: str, format: str | None = None) -> str | None:
        """Why a linear layer cannot be quantized at all, or be stored in this format."""

    @abstractmethod
    def misreadings(
        self, quantized: Mapping[str, Quantized], *, is_compressed: bool, decodes: bool
    ) -> Iterator[tuple[str, str]]:
        """What transformers' own loader would misread in this model, each with a stored name.

        `is_compressed` means compressed-tensors' convention, and `decodes` that it does so at once.
        """

    @abstractmethod
    def runs_in_fp8(self, quantized: Collection[str]) -> bool:
        """Whether transformers' own FP8 modules can take the place of these weights' layers."""
