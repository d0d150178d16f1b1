"""Chooses the convention in which a model is written, and tells readers about its layers."""

from collections.abc import Container
from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor, nn

from ragtile._checkpoints import markers, misreadings, patterns, stacks
from ragtile._checkpoints.contents import Weight
from ragtile._checkpoints.files import Json
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.refusal import refusal
from ragtile._checkpoints.source import Headers
from ragtile._checkpoints.writers import comfyui, compressed_tensors, deepseek, gpt_oss
from ragtile._checkpoints.writers.common import Layers, Tensors, Writer, scheme_of
from ragtile._tensor.checks import check_choice
from ragtile._tensor.formats import ENCODED_FORMATS, FORMATS, FP8_1X128, FP8_128X128
from ragtile._tensor.quantized import Quantized, is_per_tensor
from ragtile._tensor.rearrange import transposed

if TYPE_CHECKING:
    from ragtile._checkpoints.architecture import Architecture


def writer_for(format: str, target: str) -> Writer:
    check_choice("--target", target, ("huggingface", "comfyui"))
    if target == "comfyui":
        check_choice("--format, for ComfyUI,", format, comfyui.WRITTEN_FORMATS)
        return comfyui
    check_choice("--format", format, ENCODED_FORMATS)
    return deepseek if format == FP8_128X128 else compressed_tensors


class Convention:
    """For a model with these weights, of which at least one is quantized.

    `model` must still have its plain modules, and `cache_scheme` is that of `source.cache_scheme`.
    """

    def __init__(
        self,
        headers: Headers,
        model: "Architecture | None",
        config: Json,
        target: str,
        cache_scheme: Json | None = None,
    ) -> None:
        self._headers, self._model, self._cache_scheme = headers, model, cache_scheme
        self._recipes = model.recipe_of if model else {}
        quantized = [header for header in headers.values() if isinstance(header, Quantized)]
        self._format, *others = {header.format for header in quantized}
        self._is_mixed, self._target = bool(others), target
        are_stacks = all(len(q.shape) == 3 for q in quantized)
        self._is_gpt_oss = are_stacks and gpt_oss.serves(config, self._format)
        self._split: dict[str, str] = {}
        self._fault: str | None = None
        self._needing_even_scales: list[str] = []
        self._converted_scheme: str | None = None
        self._must_decode = False
        if self.writer in (compressed_tensors, deepseek):
            self._split = self._stacks_to_split()
            if "model_type" in config:
                self._judge(config["model_type"])

    @property
    def writer(self) -> Writer:
        """A loaded model holds its convention, and a module cannot be copied or pickled."""
        if self._target == "comfyui":
            return comfyui
        if self._is_mixed:
            return compressed_tensors
        return gpt_oss if self._is_gpt_oss else writer_for(self._format, self._target)

    def _can_split(self, name: str, usual: str) -> bool:
        weight, recipe = self._headers[name], self._recipes.get(name)
        if not isinstance(weight, Quantized) or len(weight.shape) != 3:
            return False
        rows = weight.shape[1] // len(stacks.layers_of(usual, 0))
        if weight.format == FP8_1X128 or rows % FORMATS[weight.format].block_rows:
            return False  # No other reader takes these as layers either.
        if self._model is None:
            return usual != name  # Only Granite's names tell that gate and up are not interleaved.
        if recipe is None:  # A draft layer is like the others.
            is_transposed = patterns.is_transposed_stack(name, self._headers)
        elif recipe.converter is None:
            is_transposed = recipe.source_is_transposed
        else:
            return False
        # The converter turns a stack to quantize it, unless its blocks are square.
        return self._has_plain_gate_and_up and not (is_transposed and weight.format == FP8_128X128)

    @cached_property
    def _has_plain_gate_and_up(self) -> bool:
        modules = self._model.modules.values() if self._model else ()
        kinds = {
            module.is_concatenated and not module.has_bias
            for module in modules
            if hasattr(module, "is_concatenated")
        }
        return kinds == {True}

    def _stacks_to_split(self) -> dict[str, str]:
        usual = {name: found for name in self._headers if (found := stacks.usual_name(name))}
        able = {found for name, found in usual.items() if self._can_split(name, found)}
        return {n: u for n, u in usual.items() if able.issuperset(patterns.stacks_beside(u))}

    def _separates(self, name: str) -> bool:
        """In compressed-tensors' convention, readers take Llama 4's experts only one by one."""
        return (
            self.writer is compressed_tensors
            and self._model is not None
            and name in self._recipes
            and len(self._headers[name].shape) == 3
            and self._model.is_in_dense_experts(self._recipes[name].targets[0])
        )

    def _as_layers(self, name: str, weight: Weight) -> dict[str, Weight]:
        if name in self._split:
            return stacks.split(self._split[name], weight)
        if not self._separates(name):
            return {name: weight}
        if self._recipes[name].source_is_transposed:
            if isinstance(weight, Tensor):
                weight = weight.mT
            elif is_per_tensor(weight):  # The converter has turned any other to quantize it.
                weight = transposed(weight)
        return stacks.split(name, weight)

    def pack(self, name: str, weight: Weight) -> Tensors:
        """The tensors that are stored for this weight."""
        tensors: Tensors = {}
        for layer, own in self._as_layers(name, weight).items():
            tensors |= self.writer.pack(layer, own) if isinstance(own, Quantized) else {layer: own}
        return tensors

    def _judge(self, model_type: str) -> None:
        """Finds how transformers' own loader can read the tensors as they are stored, if at all."""
        stored = {n: w for item in self._headers.items() for n, w in self._as_layers(*item).items()}
        model = self._model
        if model is None and model_type not in misreadings.KNOWN_BY_NAME:
            self._fault = "layers that were chosen by their names alone"
            return
        if model and stored.keys() != self._headers.keys():
            model = type(model)(model.model, stored)
        loader = misreadings.StockLoader(stored, model)
        if self.writer is deepseek:
            faults = loader.in_deepseek()
        else:
            faults = loader.in_compressed_tensors(quantizes_cache=bool(self._cache_scheme))
        if fault := next(faults, None):
            self._fault = "{}, such as {}".format(*fault)
        elif self.writer is deepseek:
            self._needing_even_scales = loader.needing_even_scales
            self._must_decode = not loader.runs_in_fp8()
        else:
            self._converted_scheme = loader.converted_scheme
            # It decodes these anyway, but by default too late for code that reads a `weight`.
            self._must_decode = loader.has_one_scheme

    def marker(self) -> Json | None:
        """The model's `quantization_config`."""
        marker = self.writer.marker(self._layers())
        additions = {
            "kv_cache_scheme": self._cache_scheme,
            "dequantize": self._must_decode,
            stacks.KEY: self._split,
        }
        return marker and marker | {key: value for key, value in additions.items() if value}

    def fault(self, even: Container[str] = ()) -> str | None:
        """What transformers' loader could misread. `even` is as `misreadings.evenly_scaled`."""
        uneven = (name for name in self._needing_even_scales if name not in even)
        faults = (f"{misreadings.PARTIAL_BLOCKS}, such as {name}" for name in uneven)
        return self._fault or next(faults, None)

    def config_entries(self, even: Container[str] = ()) -> Json:
        """What config.json gains."""
        marker, fault = self.marker(), self.fault(even)
        return ({markers.KEY: marker} if marker else {}) | (refusal(fault) if fault else {})

    def _layers(self) -> Layers:
        """Servers know a layer by its stored name, and transformers by its name in the model."""
        quantized: dict[str, str] = {}
        embeddings = set()
        # A head that shares the embedding's weight is in the model, but not in its files.
        plain = {"lm_head"}
        for name, header in self._headers.items():
            stored = {layer_of(layer) for layer in self._as_layers(name, header)}
            if isinstance(header, Quantized):
                targets = self._recipes[name].targets if name in self._recipes else []
                layers = stored.union(map(layer_of, targets))
                quantized |= dict.fromkeys(layers, scheme_of(header))
                if self._is_embedding(name):
                    embeddings |= layers
            elif patterns.is_layer(name, header.shape):
                plain |= stored
                # Servers decide for all of a layer's experts by the names of the first.
                usual = stacks.usual_name(name)
                if usual and (name in self._recipes or usual != name):
                    plain.update(map(layer_of, stacks.layers_of(usual, 0)))
        for layer, module in self._model.modules.items() if self._model else ():
            # transformers would replace any module of this name by its own FP8 experts.
            if isinstance(module, nn.Linear) or (
                self.writer is deepseek and layer.endswith(".experts")
            ):
                plain.add(layer)
        kept = sorted(plain - quantized.keys())
        return Layers(
            dict(sorted(quantized.items())), kept, sorted(embeddings), self._converted_scheme
        )

    def _is_embedding(self, name: str) -> bool:
        if self._model and name in self._recipes:
            return isinstance(self._model.holder(self._recipes[name].targets[0]), nn.Embedding)
        return patterns.sensitive_kind(name) == "embedding"
