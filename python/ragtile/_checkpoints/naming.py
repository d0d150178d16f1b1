"""Finds the parameter of a model in transformers that each stored name belongs to."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

# A block of the model, a place in it, and then one expert's layer or a stack of experts.
_EXPERT = re.compile(r"(.*\.\d+\.)(?:\w+\.)*experts(\.\d+\.\w+\.\w+)")
_STACK = re.compile(r"(.*\.\d+\.)(?:\w+\.)*(?:experts|moe)(\.\w+_proj(?:_bias)?)(?:\.weight)?")

# The parameter's name, and the pattern of the converter that makes it, if there is one.
Match = tuple[str, str | None]


def separate_experts(*, is_transposed: bool) -> list[Any]:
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
    """Args:
        experts: the names of the model's layers of experts.
        joins: conversions to try where the model's own find no parameter.

    Attributes:
        conversions: transformers' for this model.
        converter_of: for each pattern, its converter.
    """

    def __init__(
        self, model: Any, parameters: Mapping[str, Any], experts: Iterable[str], joins: list[Any]
    ) -> None:
        self._prefix, self._parameters, self.joins = model.base_model_prefix, parameters, joins
        self._places = sorted({re.split(r"\.\d+\.", layer)[-1] for layer in experts})
        self.conversions = found = get_model_conversion_mapping(model)
        self._renamings = [c for c in found if isinstance(c, loading.WeightRenaming)]
        self._converters = [c for c in found if isinstance(c, loading.WeightConverter)]
        self.converter_of = {p: c for c in joins + self._converters for p in c.source_patterns}

    def _renamed(self, name: str) -> Match:
        model = self._prefix, self._parameters
        usual: Match = loading.rename_source_key(name, self._renamings, self._converters, *model)
        if usual[0] in self._parameters:
            return usual
        if name in self._parameters:
            return name, None
        other: Match = loading.rename_source_key(usual[0], [], self.joins, *model)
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
