"""Finds the parameter of a model in transformers that each stored name belongs to, and how."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ragtile.checkpoints import Recipe
from ragtile.integrations._layers.experts import has_stacks, holds_transposed

# A block of the model, a place in it, and then one expert's layer or a stack of experts.
_EXPERT = re.compile(r"(.*\.\d+\.)(?:\w+\.)*experts(\.\d+\.\w+\.\w+)")
_STACK = re.compile(r"(.*\.\d+\.)(?:\w+\.)*(?:experts|moe)(\.\w+_proj(?:_bias)?)(?:\.weight)?")

# The parameter's name, and the pattern of the converter that makes it, if there is one.
Match = tuple[str, str | None]


def _stand_in(config: Any, parameters: Mapping[str, Tensor], **others: Any) -> Any:
    """All that transformers' conversions ask of a model. It outlasts the model's plain layers."""
    return SimpleNamespace(config=config, get_parameter=parameters.__getitem__, **others)


def reverted(
    config: Any, parameters: Mapping[str, Tensor], conversions: Any, state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    model = _stand_in(config, parameters, _weight_conversions=conversions)
    return dict(loading.revert_weight_conversion(model, state))


@dataclass(eq=False)
class ModelRecipe(Recipe):
    """Attributes:
    converter: transformers' `WeightConverter`, or None for one source and one target.
    patterns: for each source, the converter's pattern that it matched.
    """

    config: Any = None
    converter: Any = None
    patterns: dict[str, str | None] = field(default_factory=dict)

    @property
    def only_renames(self) -> bool:
        return self.converter is None

    def convert(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return super().convert(tensors)
        converter, model = copy.deepcopy(self.converter), _stand_in(self.config, self.parameters)
        for (source, pattern), tensor in zip(self.patterns.items(), tensors, strict=True):
            converter.add_tensor(self.targets[0], source, pattern, tensor)
        results = converter.convert(self.targets[0], model=model, config=self.config)
        return {name: got[0] if isinstance(got, list) else got for name, got in results.items()}

    def revert(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """transformers would guess the names by patterns, and gets some wrong."""
        if self.converter is None:
            return super().revert(state)
        targets, by_pattern = {name: state[name] for name in self.targets}, defaultdict(list)
        made = reverted(self.config, self.parameters, [self.converter], targets)
        if len(made) == len(self.sources) == 1:
            return dict(zip(self.sources, made.values(), strict=True))
        for name in sorted(made, key=loading.dot_natural_key, reverse=True):
            by_pattern[self.converter.rename_source_key(name)[1]].append(made[name])
        return {name: by_pattern[pattern].pop() for name, pattern in self.patterns.items()}


def _separate_experts(*, is_transposed: bool) -> list[Any]:
    """llm-compressor stores each expert as three layers, even where the original has stacks."""
    merge, turn = loading.MergeModulelist(0), [loading.Transpose(1, 2)] * is_transposed
    halves = ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"]
    join = [merge, loading.Concatenate(1), *turn]
    return [
        loading.WeightConverter(
            "experts.*.gate_up_proj.weight", "experts.gate_up_proj", [merge, *turn]
        ),
        loading.WeightConverter(halves, "experts.gate_up_proj", join),
        loading.WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [merge, *turn]),
    ]


class Naming:
    """Attributes:
    conversions: transformers' for this model.
    joins: our own, to try where those find no parameter.
    converter_of: for each pattern, its converter.
    """

    def __init__(self, model: Any, parameters: Mapping[str, Tensor]) -> None:
        self._prefix, self._parameters, self.joins = model.base_model_prefix, parameters, []
        experts = {name: module for name, module in model.named_modules() if has_stacks(module)}
        first = next(iter(experts.values()), None)
        if first is not None and getattr(first, "is_concatenated", True):
            self.joins = _separate_experts(is_transposed=holds_transposed(first))
        self._places = sorted({re.split(r"\.\d+\.", layer)[-1] for layer in experts})
        self.conversions = found = get_model_conversion_mapping(model)
        self._renamings = [c for c in found if isinstance(c, loading.WeightRenaming)]
        self._converters = [c for c in found if isinstance(c, loading.WeightConverter)]
        self.converter_of = {p: c for c in self.joins + self._converters for p in c.source_patterns}

    def _usual(self, name: str) -> Match:
        model = self._prefix, self._parameters
        found: Match = loading.rename_source_key(name, self._renamings, self._converters, *model)
        return (
            (name, None) if found[0] not in self._parameters and name in self._parameters else found
        )

    def is_foreign(self, name: str) -> bool:
        """Whether transformers alone would find no place for it."""
        return self._usual(name)[0] not in self._parameters

    def _renamed(self, name: str) -> Match:
        if (usual := self._usual(name))[0] in self._parameters:
            return usual
        other: Match = loading.rename_source_key(
            usual[0], [], self.joins, self._prefix, self._parameters
        )
        return other if other[0] in self._parameters else usual

    def _moved(self, name: str) -> Match | None:
        """Writers put experts at other places in their block, such as under `moe`."""
        if not (match := _EXPERT.fullmatch(name) or _STACK.fullmatch(name)):
            return None
        tried = {self._renamed(match[1] + place + match[2]) for place in self._places}
        found = [each for each in tried if each[0] in self._parameters]
        return found[0] if len(found) == 1 else None

    def match(self, names: Collection[str]) -> dict[str, Match]:
        """In transformers' order, which decides how experts are stacked.

        A name that the model has no place for gets one that is not a parameter's.
        """
        found = {name: self._renamed(name) for name in sorted(names, key=loading.dot_natural_key)}
        filled, first_for = {target for target, _ in found.values()}, dict[str, str]()
        for name in [name for name in found if found[name][0] not in self._parameters]:
            if (moved := self._moved(name)) and moved[0] not in filled:
                first = first_for.setdefault(moved[0], name)
                if _holder(first) != _holder(name):
                    raise ValueError(f"either {first} or {name} could belong to {moved[0]}")
                found[name] = moved
        return found


def _holder(name: str) -> str:
    return re.sub(r"(?<=experts)\.\d+\..*", "", name)
