"""What a model's own class in transformers says about the tensors of its checkpoint."""

import copy
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.quantizers.quantizers_utils import should_convert_module

from ragtile import Quantized
from ragtile.checkpoints import Architecture
from ragtile.integrations._layers.experts import (
    has_dense_input,
    has_stacks,
    holds_transposed,
    stack_names,
)
from ragtile.integrations.transformers import _fp8_modules
from ragtile.integrations.transformers._configuration import empty_model
from ragtile.integrations.transformers._naming import ModelRecipe, Naming, reverted

Headers = Mapping[str, Tensor | Quantized]


def _is_symmetric(weight: Quantized) -> bool:
    """Whether its scales would fit it either way round."""
    is_per_tensor = weight.format == "fp8_1x128" and weight.scales.shape[-2:] == (1, 1)
    return weight.format == "fp8_128x128" or is_per_tensor


def _collects_scales(converter: Any) -> bool:
    return all(pattern.endswith(".weight") for pattern in converter._original_source_patterns)


class ModelArchitecture(Architecture):
    """Raises `ValueError` if the stored tensors' shapes are not those of the model's parameters."""

    model: Any

    def __init__(self, model: Any, headers: Headers) -> None:
        super().__init__(model, headers)
        self.ties, self.model_type = model.all_tied_weights_keys, model.config.model_type
        self._head, self.unused = model.get_output_embeddings(), {}
        experts = [each for each in self.modules.values() if hasattr(each, "is_concatenated")]
        self.has_plain_experts = {e.is_concatenated and not e.has_bias for e in experts} == {True}

        self._naming = naming = Naming(model, self.parameters)
        by_target = self._match()
        self._conversions = [each for each in naming.conversions if each.was_used()]
        self.revert_others = partial(reverted, model.config, self.parameters, self._conversions)
        for recipe in by_target.values():
            recipe.joins_layers = len(set(recipe.patterns.values())) > 1
            recipe.is_foreign = naming.is_foreign(recipe.sources[0])
            if self.is_stack(recipe.targets[0]):
                self._orient(recipe, by_target)
            self._find_targets(recipe)
        self.recipes = list(by_target.values())
        own = (r for r in by_target.values() if r.converter and r.converter not in naming.joins)
        self.joined = [recipe.sources for recipe in own if _collects_scales(recipe.converter)]

    def _match(self) -> dict[str, ModelRecipe]:
        by_target: dict[str, ModelRecipe] = {}
        for name, (target, pattern) in self._naming.match(self.headers).items():
            if target not in self.parameters:
                self.unused[name] = target
            elif target not in by_target or pattern:  # Of two tensors for one name, the first wins.
                if target not in by_target:
                    how = {
                        "config": self.model.config,
                        "converter": self._naming.converter_of.get(pattern),
                    }
                    by_target[target] = ModelRecipe(self.parameters, [target], **how)
                recipe = by_target[target]
                recipe.patterns[name], recipe.shapes[name] = pattern, self.headers[name].shape
        return by_target

    def _orient(self, recipe: ModelRecipe, by_target: Mapping[str, ModelRecipe]) -> None:
        """Stacks are stored either way round. A square one follows the other of its layer."""
        target = recipe.targets[0]
        recipe.target_is_transposed = holds_transposed(self.holder(target))
        operations = recipe.converter.operations if recipe.converter else []
        if not all(isinstance(operation, loading.Transpose) for operation in operations):
            return
        recipe.converter = None
        for stack in (target, *self.stacks_beside(target)):
            if stack in by_target and len(by_target[stack].shapes) == 1:
                (stored,), held = by_target[stack].shapes.values(), self.parameters[stack]
                if len(stored) == 3 and stored[1] != stored[2]:
                    turns = stored != held.shape
                    recipe.source_is_transposed = recipe.target_is_transposed != turns
                    return
        header = self.headers[recipe.sources[0]]
        blocks_tell = isinstance(header, Quantized) and not _is_symmetric(header)
        recipe.source_is_transposed = recipe.target_is_transposed and not blocks_tell

    def _find_targets(self, recipe: ModelRecipe) -> None:
        problem = f"{recipe.sources[0]} does not fit {type(self.model).__name__}"
        try:
            made = recipe.convert(torch.empty(s, device="meta") for s in recipe.shapes.values())
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(f"{problem}: {error}") from None
        for name, tensor in made.items():
            wanted = self.parameters.get(name)
            if wanted is None or tensor.shape != wanted.shape:
                expected = "no such parameter" if wanted is None else list(wanted.shape)
                raise ValueError(
                    f"{problem}: it gives {name} the shape {list(tensor.shape)}, "
                    f"but the model's configuration has {expected}"
                )
        recipe.targets = sorted(made, key=lambda name: name != recipe.targets[0])

    def used(self, names: Collection[str]) -> list[str]:
        matches = self._naming.match(names)
        return [name for name in names if matches[name][0] in self.parameters]

    def stacks_beside(self, parameter: str) -> list[str]:
        layer, module = parameter.rpartition(".")[0], self.holder(parameter)
        return [f"{layer}.{name}" for name in stack_names(module)] if has_stacks(module) else []

    def is_linear(self, parameter: str) -> bool:
        """Other subclasses, such as some routers, compute something else."""
        kind = type(self.holder(parameter))
        return parameter.endswith(".weight") and (
            kind is nn.Linear or kind.__name__ == "FalconLinear"
        )

    def is_output_head(self, parameter: str) -> bool:
        return self.holder(parameter) is self._head

    def is_read_by_expert(self, parameter: str) -> bool:
        return has_dense_input(self.holder(parameter))

    def obstacle(self, parameter: str, format: str | None = None) -> str | None:
        model, layer = self.model, parameter.rpartition(".")[0]
        # `weight.data` would be the codes. A model on the meta device cannot be run to find out.
        code = getattr(inspect.unwrap(type(self.holder(layer)).forward), "__code__", None)
        if code and {layer.rpartition(".")[2], "weight", "data"} <= set(code.co_names):
            return "the model uses weight.data"
        in_fp32 = [
            *(model._keep_in_fp32_modules or ()),
            *(model._keep_in_fp32_modules_strict or ()),
        ]
        is_plain = type(self.holder(parameter)) is nn.Linear
        if format == "fp8_128x128" and not (is_plain and should_convert_module(layer, in_fp32)):
            return "transformers cannot hold this layer in FP8"
        return None

    def runs_in_fp8(self, quantized: Collection[str]) -> bool:
        return _fp8_modules.can_replace(self, quantized)

    def misreadings(
        self, quantized: Mapping[str, Quantized], *, is_compressed: bool, decodes: bool
    ) -> Iterator[tuple[str, str]]:
        joined, packed = {name for names in self.joined for name in names}, []
        for name, recipe in self.recipe_of.items():
            assert isinstance(recipe, ModelRecipe)
            target = recipe.targets[0]
            if recipe.converter in self._naming.joins:
                if not self.is_read_by_expert(target):
                    yield "experts that it loads only as unquantized stacks", name
            elif name in joined:
                if len(recipe.targets) > 1:
                    yield "layers that it splits as a quantized model loads", name
            elif name in quantized and (recipe.converter or not self._finds_scales(name, target)):
                yield "quantized weights whose scales it does not look for", name
            if not is_compressed or name not in quantized or self.is_stack(target):
                continue
            if self.is_tied(target) or not isinstance(
                self.holder(target), nn.Linear | nn.Embedding
            ):
                yield "quantized weights that are tied, or are not those of a layer", name
            elif name in joined:
                yield "quantized layers that it joins or reorders", name
            elif quantized[name].data.dtype == torch.uint8:
                packed.append(target)
        # Until it is decoded, a packed layer has no `weight`.
        if packed and not decodes and (needed := self._read_to_initialize(packed)):
            yield "4-bit layers that the model's class initializes by name", needed

    def _finds_scales(self, name: str, target: str) -> bool:
        """It renames a scale apart from its weight, and then looks for the word `weight`."""
        scale = f"{name}_scale"
        for renaming in (each for each in self._conversions if not hasattr(each, "operations")):
            name, scale = (renaming.rename_source_key(each)[0] for each in (name, scale))
        arrives = scale == f"{name}_scale" and (target.endswith(name) or name.endswith(target))
        return arrives and name.endswith(".weight") and "weight." not in name

    def _read_to_initialize(self, weights: Iterable[str]) -> str | None:
        """One of these linear weights that the model's `_init_weights` cannot do without."""
        model = copy.deepcopy(self.model)
        for module in model.modules():
            module._is_hf_initialized = False
        names = {model.get_submodule(name.removesuffix(".weight")): name for name in weights}
        for layer in names:
            del layer.weight
        try:
            with torch.device("meta"):
                model.initialize_weights()
        except AttributeError as error:
            return names.get(error.obj)
        except RuntimeError:  # It needs real values.
            pass
        return None


def described(settings: dict[str, Any], headers: Headers) -> ModelArchitecture:
    """For the model of a config.json."""
    found = ModelArchitecture(empty_model(settings), headers)
    if not found.recipes:
        raise ValueError(f"no tensor has a name that {type(found.model).__name__} knows")
    return found
