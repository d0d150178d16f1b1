"""Chooses the convention in which a model is written, and tells readers about its layers."""

from collections.abc import Callable, Container, Iterable, Sequence

from torch import Tensor, nn

from ragtile._checkpoints import patterns
from ragtile._checkpoints.files.entries import KEY, SIGNATURE, refusal
from ragtile._checkpoints.files.layout import Json
from ragtile._checkpoints.misreadings import KNOWN_BY_NAME, StockLoader, Verdict
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.readers import stacks
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.readers.contents import Headers, Weight
from ragtile._checkpoints.writers import compressed_tensors, deepseek, gpt_oss
from ragtile._checkpoints.writers.common import Layers, Tensors, Writer, scheme_of
from ragtile._tensor.formats import FORMATS, FP8_1X128, FP8_128X128
from ragtile._tensor.quantized import Quantized
from ragtile._tensor.rearrange import can_transpose, transposed


def general_writer(formats: Iterable[str]) -> Writer:
    """Only compressed-tensors' convention can mix formats."""
    return deepseek if set(formats) <= {FP8_128X128} else compressed_tensors


def _writer_for(quantized: Sequence[Quantized], model_type: str | None) -> Writer:
    is_gpt_oss = (gpt_oss.serves(model_type, q.format) and len(q.shape) == 3 for q in quantized)
    return gpt_oss if quantized and all(is_gpt_oss) else general_writer(q.format for q in quantized)


class Convention:
    """For a model with these weights.

    `cache_scheme` is that of `source.cache_scheme`, and `even` as `misreadings.evenly_scaled`.
    Without a `writer`, it takes the one that suits the weights' formats.

    Attributes:
        stored: the weights under the names that they are stored by.
        verdict: what transformers' own loader makes of the result.
    """

    def __init__(
        self,
        headers: Headers,
        model: Architecture | None,
        model_type: str | None,
        cache_scheme: Json | None,
        even: Container[str] = (),
        writer: Writer | None = None,
    ) -> None:
        self._headers, self._model, self._cache_scheme = headers, model, cache_scheme
        self._recipes = model.recipe_of if model else {}
        quantized = [header for header in headers.values() if isinstance(header, Quantized)]
        self.model_type, self._is_plain = model_type, not quantized
        self.writer: Writer = writer or _writer_for(quantized, model_type)
        is_general = quantized and self.writer in (compressed_tensors, deepseek)
        self._split = self._stacks_to_split() if is_general else {}
        self._stored_as = {
            name: self._as_layers(name, header, stacks.split_header)
            for name, header in headers.items()
        }
        self.stored = {n: w for layers in self._stored_as.values() for n, w in layers.items()}
        self.verdict = self._judge(model_type, even) if is_general and model_type else Verdict()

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
        elif recipe.only_renames:
            is_transposed = recipe.source_is_transposed
        else:
            return False
        # The converter turns a stack to quantize it, unless its blocks are square.
        return self._model.has_plain_experts and not (
            is_transposed and weight.format == FP8_128X128
        )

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
            and self._model.is_read_by_expert(self._recipes[name].targets[0])
        )

    def _as_layers(
        self, name: str, weight: Weight, split: Callable[[str, Weight], dict[str, Weight]]
    ) -> dict[str, Weight]:
        if name in self._split:
            return split(self._split[name], weight)
        if not self._separates(name):
            return {name: weight}
        if self._recipes[name].source_is_transposed:
            if isinstance(weight, Tensor):
                weight = weight.mT
            elif can_transpose(weight):  # The converter has turned any other to quantize it.
                weight = transposed(weight)
        return split(name, weight)

    def pack(self, name: str, weight: Weight) -> Tensors:
        """The tensors that are stored for this weight."""
        tensors: Tensors = {}
        for layer, own in self._as_layers(name, weight, stacks.split).items():
            tensors |= self.writer.pack(layer, own) if isinstance(own, Quantized) else {layer: own}
        return tensors

    def _judge(self, model_type: str, even: Container[str]) -> Verdict:
        stored, model = self.stored, self._model
        if model is None and model_type not in KNOWN_BY_NAME:
            return Verdict("layers that were chosen by their names alone")
        if model and stored.keys() != self._headers.keys():
            model = model.with_headers(stored)
        loader = StockLoader(stored, model)
        if self.writer is deepseek:
            return loader.on_deepseek(even)
        return loader.on_compressed_tensors(quantizes_cache=bool(self._cache_scheme))

    def config_entries(self) -> Json:
        """What config.json gains."""
        if self._is_plain or (marker := self.writer.marker(self._layers())) is None:
            return {}
        additions = {
            "kv_cache_scheme": self._cache_scheme,
            "dequantize": self.verdict.must_decode,
            stacks.KEY: self._split,
        }
        marker |= {key: value for key, value in additions.items() if value} | SIGNATURE
        return {KEY: marker} | (refusal(self.verdict.fault) if self.verdict.fault else {})

    def _layers(self) -> Layers:
        """Servers know a layer by its stored name, and transformers by its name in the model."""
        quantized: dict[str, str] = {}
        embeddings = set()
        # A head that shares the embedding's weight is in the model, but not in its files.
        plain = {"lm_head"}
        for name, header in self._headers.items():
            stored = set(map(layer_of, self._stored_as[name]))
            if first := patterns.first_expert(name):
                stored.add(first)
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
        kept, scheme = sorted(plain - quantized.keys()), self.verdict.converted_scheme
        return Layers(dict(sorted(quantized.items())), kept, sorted(embeddings), scheme)

    def _is_embedding(self, name: str) -> bool:
        if self._model and name in self._recipes:
            return isinstance(self._model.holder(self._recipes[name].targets[0]), nn.Embedding)
        return patterns.sensitive_kind(name) == "embedding"
