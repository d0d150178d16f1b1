"""Chooses the convention in which a model is written, and tells readers about its layers."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from ragtile._checkpoints import markers, patterns
from ragtile._checkpoints.contents import Weight
from ragtile._checkpoints.files import Json
from ragtile._checkpoints.misreadings import by_transformers
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.source import Headers
from ragtile._checkpoints.writers import comfyui, compressed_tensors, deepseek, gpt_oss
from ragtile._checkpoints.writers.common import Layers, Tensors, Writer, scheme_of
from ragtile._tensor.checks import check_choice
from ragtile._tensor.formats import FORMATS, FP8_128X128, is_per_row
from ragtile._tensor.quantized import Quantized, is_per_tensor
from ragtile._tensor.rearrange import transposed

if TYPE_CHECKING:
    from ragtile._checkpoints.architecture import Architecture

# transformers takes this entry of config.json for a file's name, and quotes it as it raises.
REFUSAL_KEY = "transformers_weights"


def refusal_entry(reason: str) -> Json:
    return {
        REFUSAL_KEY: f"[This is no file name.] transformers' own loader would misread this model, "
        f"because of {reason}. Install ragtile, and load it with "
        "ragtile.integrations.transformers.from_pretrained(name)."
    }


def writer_for(format: str, target: str) -> Writer:
    check_choice("--target", target, ("huggingface", "comfyui"))
    if target == "comfyui":
        check_choice("--format, for ComfyUI,", format, comfyui.WRITTEN_FORMATS)
        return comfyui
    check_choice("--format", format, FORMATS)
    return deepseek if format == FP8_128X128 else compressed_tensors


def _rows_of(matrix: Weight, rows: slice) -> Weight:
    if isinstance(matrix, Tensor):
        return matrix[rows].contiguous()
    scales = matrix.scales if is_per_tensor(matrix) else matrix.scales[rows]
    global_scale = matrix.global_scale
    if global_scale is not None and is_per_row(global_scale, matrix.data):
        global_scale = global_scale[rows]
    return matrix._with_parts(matrix.data[rows].contiguous(), scales, global_scale)


class Convention:
    """For a model with these weights, of which at least one is quantized."""

    _cache_scheme: Json | None = None  # Release 0.2's pickles have none.

    def __init__(
        self,
        headers: Headers,
        model: "Architecture | None",
        config: Json,
        target: str,
        cache_scheme: Json | None = None,
    ) -> None:
        self._cache_scheme = cache_scheme
        self._headers, self._model = headers, model
        self._recipes = model.recipe_of if model else {}
        quantized = [header for header in headers.values() if isinstance(header, Quantized)]
        self._format, *others = {header.format for header in quantized}
        self._is_mixed, self._target = bool(others), target
        are_stacks = all(len(q.shape) == 3 for q in quantized)
        self._is_gpt_oss = are_stacks and gpt_oss.serves(config, self._format)

    @property
    def writer(self) -> Writer:
        """A loaded model holds its convention, and a module cannot be copied or pickled."""
        if self._target == "comfyui":
            return comfyui
        if self._is_mixed:
            return compressed_tensors
        return gpt_oss if self._is_gpt_oss else writer_for(self._format, self._target)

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
        if not self._separates(name):
            return {name: weight}
        if self._recipes[name].source_is_transposed:
            if isinstance(weight, Tensor):
                weight = weight.mT
            elif is_per_tensor(weight):  # The converter has turned any other to quantize it.
                weight = transposed(weight)
        experts, _, stack = name.rpartition(".")
        half = weight.shape[1] // 2
        halves = {"gate_proj": slice(half), "up_proj": slice(half, None)}
        return {
            f"{experts}.{expert}.{layer}.weight": _rows_of(weight[expert], rows)
            for expert in range(weight.shape[0])
            for layer, rows in (halves if stack == "gate_up_proj" else {stack: slice(None)}).items()
        }

    def pack(self, name: str, weight: Weight) -> Tensors:
        """The tensors that are stored for this weight."""
        tensors: Tensors = {}
        for layer, own in self._as_layers(name, weight).items():
            tensors |= self.writer.pack(layer, own) if isinstance(own, Quantized) else {layer: own}
        return tensors

    def marker(self) -> Json | None:
        marker = self.writer.marker(self._layers())
        if marker and self._cache_scheme:
            marker["kv_cache_scheme"] = self._cache_scheme
        return marker

    def config_entries(self) -> Json:
        """What config.json gains."""
        marker = self.marker()
        entries = {markers.KEY: marker} if marker else {}
        found = next(by_transformers(self._headers, self._model, self.writer), None)
        return entries | refusal_entry(found.what) if marker and found else entries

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
        for layer, module in self._model.modules.items() if self._model else ():
            # transformers would replace any module of this name by its own FP8 experts.
            if isinstance(module, nn.Linear) or (
                self.writer is deepseek and layer.endswith(".experts")
            ):
                plain.add(layer)
        kept = sorted(plain - quantized.keys())
        return Layers(dict(sorted(quantized.items())), kept, sorted(embeddings))

    def _is_embedding(self, name: str) -> bool:
        if self._model and name in self._recipes:
            return isinstance(self._model.holder(self._recipes[name].targets[0]), nn.Embedding)
        return patterns.sensitive_kind(name) == "embedding"
