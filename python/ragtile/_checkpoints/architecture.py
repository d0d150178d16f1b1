"""What a model's own class in transformers says about the tensors of its checkpoint."""

import copy
import inspect
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import core_model_loading as loading
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.quantizers.quantizers_utils import should_convert_module

from ragtile._checkpoints.files import Json
from ragtile._checkpoints.naming import Naming, separate_experts
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.recipe import ModelFacts, Recipe
from ragtile._checkpoints.source import Headers
from ragtile._tensor.quantized import Quantized
from ragtile._tensor.rearrange import can_transpose

# For a configuration that does not name its class. The first that serves it is taken.
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModelForCausalLM",
    "AutoModel",
)


def model_class(config: Any, trusted_folder: Path | None = None, **hub_options: Any) -> Any:
    """`trusted_folder` is where the model's own code is, if that may run."""
    if trusted_folder is not None:
        own = getattr(config, "auto_map", {})
        classes = (r for r in own.values() if isinstance(r, str))  # A tokenizer's entry is a list.
        named = [r for r in classes if r.rpartition(".")[2] in (config.architectures or ())]
        if reference := next(filter(None, (*named, *map(own.get, _AUTO_CLASSES))), None):
            return get_class_from_dynamic_module(reference, trusted_folder, **hub_options)
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for auto in _AUTO_CLASSES:
        if found := getattr(transformers, auto)._model_mapping.get(type(config), None):
            return found[0] if isinstance(found, tuple) else found
    raise ValueError(f"transformers has no model for the type {config.model_type!r}")


def _with_infinities(found: Json) -> Json | float:
    """JSON has none, so transformers wraps them."""
    return float(found["__float__"]) if found.keys() == {"__float__"} else found


def stock_type(settings: Json) -> str | None:
    """A config.json's type or, if transformers lacks that, the type of a class that it names."""
    if settings.get("model_type") in transformers.CONFIG_MAPPING:
        return str(settings["model_type"])
    classes = (getattr(transformers, name, None) for name in settings.get("architectures") or ())
    return next((str(kind.config_class.model_type) for kind in classes if kind), None)


def empty_model(settings: Json) -> nn.Module:
    """The model of a config.json, on the meta device. No code from the checkpoint runs."""
    if (kind := stock_type(settings)) is None:
        raise ValueError(f"it does not know the type {settings['model_type']!r}")
    settings = json.loads(json.dumps(settings | {"model_type": kind}), object_hook=_with_infinities)
    config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    with torch.device("meta"):
        model: nn.Module = model_class(config)._from_config(config, attn_implementation="eager")
    return model


def is_linear(module: nn.Module) -> bool:
    """Other subclasses, such as some routers, compute something else."""
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear"


def has_dense_input(experts: nn.Module) -> bool:
    """Llama 4's experts are outside transformers' interface. Each gets a row for every token."""
    return type(experts).__name__ == "Llama4TextExperts"


def expert_stacks(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's two stacks, if it is a layer of experts."""
    if not (hasattr(module, "_apply_gate") or has_dense_input(module)):
        return ()
    stacks = ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj")
    return stacks if all(name in module._parameters for name in stacks) else ()


def holds_transposed(experts: nn.Module) -> bool:
    return bool(getattr(experts, "is_transposed", has_dense_input(experts)))


def _naming(model: Any, parameters: Mapping[str, torch.Tensor]) -> Naming:
    experts = {name: module for name, module in model.named_modules() if expert_stacks(module)}
    first, joins = next(iter(experts.values()), None), []
    if first is not None and getattr(first, "is_concatenated", True):
        joins = separate_experts(is_transposed=holds_transposed(first))
    return Naming(model, parameters, experts, joins)


def used_by(model: Any, names: Collection[str]) -> list[str]:
    """Those of these stored weights that the model has a place for."""
    parameters = model.state_dict()
    matches = _naming(model, parameters).match(names)
    return [name for name in names if matches[name][0] in parameters]


class Architecture:
    """Matches stored tensors to a model's parameters. Raises `ValueError` if their shapes differ.

    Attributes:
        recipe_of: for each stored tensor that the model uses, its recipe.
        filled: the parameters that some recipe makes.
        unused: for each stored tensor that the model has no place for, the name to report.
        conversions: those of transformers' conversions that were needed.
        joins: our own that were needed, for experts that the original stores as stacks.
    """

    def __init__(self, model: Any, headers: Headers) -> None:
        self.model = model
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self.facts = ModelFacts(model.config, model.state_dict())
        self.recipe_of: dict[str, Recipe] = {}
        self.unused: dict[str, str] = {}

        self._tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._head = model.get_output_embeddings()
        naming = _naming(model, self.facts.parameters)
        by_target = self._match(naming, headers)
        self.recipes = list(by_target.values())
        self.conversions = [c for c in naming.conversions if c.was_used()]
        self.joins = [c for c in naming.joins if c.was_used()]
        for recipe in self.recipes:
            if self.is_stack(recipe.targets[0]):
                self._orient(recipe, by_target, headers)
            self._find_targets(recipe)
        self.filled = {target for recipe in self.recipes for target in recipe.targets}

    def holder(self, parameter: str) -> nn.Module:
        return self.modules[layer_of(parameter)]

    def is_stack(self, parameter: str) -> bool:
        return parameter.rpartition(".")[2] in expert_stacks(self.holder(parameter))

    def is_linear(self, parameter: str) -> bool:
        return parameter.endswith(".weight") and is_linear(self.holder(parameter))

    def is_in_dense_experts(self, parameter: str) -> bool:
        return has_dense_input(self.holder(parameter))

    def is_tied(self, parameter: str) -> bool:
        return parameter in self._tied

    def is_output_head(self, parameter: str) -> bool:
        return self.holder(parameter) is self._head

    def has_codes_read(self, parameter: str) -> bool:
        """Its model seems to use `weight.data`, which would be a quantized weight's codes."""
        parent = self.modules[layer_of(layer_of(parameter))]
        code = getattr(inspect.unwrap(type(parent).forward), "__code__", None)
        layer = layer_of(parameter).rpartition(".")[2]
        return code is not None and {layer, "weight", "data"} <= set(code.co_names)

    def stays_in_fp32(self, parameter: str) -> bool:
        """transformers loads it in FP32 if the model is FP16, and never as FP8."""
        model = self.model
        names = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
        return not should_convert_module(layer_of(parameter), names)

    def stacks_beside(self, parameter: str) -> list[str]:
        """Both stacks of the layer of experts that holds this one."""
        return [f"{layer_of(parameter)}.{name}" for name in expert_stacks(self.holder(parameter))]

    def read_to_initialize(self, weights: Iterable[str]) -> str | None:
        """One of these linear weights that the model's `_init_weights` cannot do without."""
        model = copy.deepcopy(self.model)
        for module in model.modules():
            module._is_hf_initialized = False
        names = {model.get_submodule(layer_of(name)): name for name in weights}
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

    def _match(self, naming: Naming, headers: Headers) -> dict[str, Recipe]:
        by_target: dict[str, Recipe] = {}
        for name, (target, pattern) in naming.match(headers).items():
            if target not in self.facts.parameters:
                self.unused[name] = target
            elif target not in by_target or pattern:  # Of two tensors for one name, the first wins.
                if target not in by_target:
                    converter = naming.converter_of.get(pattern)
                    by_target[target] = Recipe(self.facts, [target], converter)
                recipe = self.recipe_of[name] = by_target[target]
                recipe.patterns[name], recipe.shapes[name] = pattern, headers[name].shape
        return by_target

    def _orient(self, recipe: Recipe, by_target: Mapping[str, Recipe], headers: Headers) -> None:
        """Stacks are stored either way round. A square one follows the other of its layer."""
        target = recipe.targets[0]
        recipe.target_is_transposed = holds_transposed(self.holder(target))
        operations = recipe.converter.operations if recipe.converter else []
        if not all(isinstance(operation, loading.Transpose) for operation in operations):
            return
        recipe.converter = None
        for stack in (target, *self.stacks_beside(target)):
            if stack in by_target and len(by_target[stack].shapes) == 1:
                (stored,), held = by_target[stack].shapes.values(), self.facts.parameters[stack]
                if len(stored) == 3 and stored[1] != stored[2]:
                    turns = stored != held.shape
                    recipe.source_is_transposed = recipe.target_is_transposed != turns
                    return
        header = headers[recipe.sources[0]]
        blocks_tell = isinstance(header, Quantized) and not can_transpose(header)
        recipe.source_is_transposed = recipe.target_is_transposed and not blocks_tell

    def _find_targets(self, recipe: Recipe) -> None:
        problem = f"{recipe.sources[0]} does not fit {type(self.model).__name__}"
        try:
            made = recipe.convert(torch.empty(s, device="meta") for s in recipe.shapes.values())
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(f"{problem}: {error}") from None
        for name, tensor in made.items():
            wanted = self.facts.parameters.get(name)
            if wanted is None or tensor.shape != wanted.shape:
                expected = "no such parameter" if wanted is None else list(wanted.shape)
                raise ValueError(
                    f"{problem}: it gives {name} the shape {list(tensor.shape)}, "
                    f"but the model's configuration has {expected}"
                )
        recipe.targets = sorted(made, key=lambda name: name != recipe.targets[0])
