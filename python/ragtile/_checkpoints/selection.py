"""Decides each tensor's format, and gives a reason for each that is not quantized."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from ragtile._checkpoints import patterns
from ragtile._checkpoints.choices import BF16, Choices
from ragtile._checkpoints.files.checkpoint import FLOAT_DTYPES
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.request import Request
from ragtile._checkpoints.source import Source
from ragtile._checkpoints.writers import compressed_tensors, deepseek, gpt_oss
from ragtile._checkpoints.writers.common import Writer, is_four_bit
from ragtile._checkpoints.writers.diffusers import Denoiser
from ragtile._tensor.formats import FP8_128X128

_PARTIAL_BLOCKS = "it, or a layer that readers join it to, is not whole FP8 blocks"
_NOT_LINEAR = "not a linear layer's weight"
_TRANSPOSED = "stored as [K, N]"


def _obstacle(model: Architecture, parameter: str, format: str) -> str | None:
    if model.is_tied(parameter):
        return "tied to another weight"
    if model.is_stack(parameter):
        return None
    if model.is_linear(parameter):
        return model.obstacle(parameter, format)
    return _TRANSPOSED if type(model.holder(parameter)).__name__ == "Conv1D" else _NOT_LINEAR


def obstacle_in_model(name: str, model: Architecture, format: str) -> str | None:
    """Why transformers could not hold this tensor of its model quantized."""
    recipe = model.recipe_of[name]
    reasons = (_obstacle(model, target, format) for target in recipe.targets)
    return next(filter(None, reasons), None if recipe.moves_rows else _TRANSPOSED)


class Selection:
    """Uses the model's class for the tensors that it knows, and name patterns for the rest.

    Attributes:
        kept: for each tensor that stays as it is, the reason.
        unfit: those of them that stay because their shape does not suit the format.
        chosen: for each of the others, its format.
        transposed: the chosen stacks that are stored as `[E, K, N]` and become `[E, N, K]`.
        even: for some of the chosen, the dimensions along which all blocks share their scale.
    """

    def __init__(
        self, source: Source, model: Architecture | None, choices: Choices, writer: Writer
    ) -> None:
        self._source, self._model, self._writer = source, model, writer
        self._recipes = model.recipe_of if model else {}
        self._request = request = Request(source, model, choices)
        self._formats = {name: request.format_of(name) for name in source.headers}
        self._spared = self._spare_all_but_experts() if writer is compressed_tensors else {}
        self._included = request.included(self._default_reason)

        by_columns = set(filter(self._is_transposed_stack, source.headers))
        shapes = {n: (h.mT if n in by_columns else h).shape for n, h in source.headers.items()}
        # Square blocks are the same either way round, so those stacks stay as readers expect them.
        turned = {name for name in by_columns if self._formats[name] != FP8_128X128}
        obstacles = {
            name: obstacle
            for format in set(self._formats.values()) - {BF16}
            for name, obstacle in writer.obstacles(shapes, format).items()
            if self._formats[name] == format
        }
        reasons = {name: self._reason(name) or obstacles.get(name) for name in source.headers}
        self.kept = {name: reason for name, reason in reasons.items() if reason}
        crosswise = {name for name, reason in self.kept.items() if reason == _TRANSPOSED}
        self._keep_layers_whole(obstacles.keys() | turned | crosswise)

        causes = set(obstacles.values())
        self.unfit = [name for name, reason in self.kept.items() if reason in causes]
        self.chosen = {name: own for name, own in self._formats.items() if name not in self.kept}
        self.transposed = turned - self.kept.keys()
        matrices = (n for n in self.chosen if n in self._recipes and len(shapes[n]) == 2)
        divided = {n: deepseek.evenly_divided(shapes[n]) for n in matrices if writer is deepseek}
        self.even = {name: dims for name, dims in divided.items() if dims}
        if choices.quantized_formats and not self.chosen:
            counts = Counter(self.kept.values()).most_common()
            summary = "; ".join(f"{reason}: {count}" for reason, count in counts)
            path = source.checkpoint.path
            raise ValueError(f"{path} has nothing to quantize ({summary}); see --include")

    def fused_set(self, name: str) -> Hashable:
        """The same for weights that a reader joins into one matrix."""
        recipe = self._recipes.get(name)
        if recipe and recipe.joins_layers:
            return recipe, tuple(filter(str.isdigit, name.split(".")))
        return patterns.fused_with(name)[0], self._source.headers[name].shape[:-2]

    def _spare_all_but_experts(self) -> dict[str, str]:
        """Beside 4-bit experts, the other layers are few weights, but would be most of the loss.

        Gives those layers 8 bits, and returns the reason for each that cannot have them.
        """
        headers, request, formats = self._source.headers, self._request, self._formats
        by_name = {name for name in headers if patterns.is_expert(name, headers[name].shape)}
        experts = by_name.union(filter(self._experts_of, headers))
        chosen = (n for n in experts if not (self._fixed_reason(n) or self._kind_kept(n)))
        if not any(is_four_bit(formats[name]) for name in chosen):
            return {}
        others = [name for name in headers if name not in experts and headers[name].dim() == 2]
        model_type = self._source.checkpoint.config.get("model_type")
        if gpt_oss.serves(model_type, request.format):
            return dict.fromkeys(others, f"{gpt_oss.NAME}'s convention covers only experts")
        others = [n for n in others if is_four_bit(formats[n]) and not request.names_format(n)]
        formats |= dict.fromkeys(others, FP8_128X128)
        reasons = {}
        for name in others:
            if not deepseek.is_whole(headers[name].shape):
                reasons[self.fused_set(name)] = _PARTIAL_BLOCKS
            elif patterns.is_llama_4(model_type) and patterns.matches(name, ["q_proj"]):
                reasons[self.fused_set(name)] = "servers reorder Q and K across FP8 blocks"
        return {name: reasons[own] for name in others if (own := self.fused_set(name)) in reasons}

    def _experts_of(self, name: str) -> str | None:
        """The layer of experts that this tensor is a weight of."""
        if self._model and (recipe := self._recipes.get(name)):
            return layer_of(recipe.targets[0]) if self._model.is_stack(recipe.targets[0]) else None
        return layer_of(name) if name in patterns.stacks_beside(name) else None

    def _is_transposed_stack(self, name: str) -> bool:
        if name in self._recipes:
            return self._recipes[name].source_is_transposed
        return patterns.is_transposed_stack(name, self._source.headers)

    def _reason(self, name: str) -> str | None:
        reason = self._fixed_reason(name)
        return reason or (None if name in self._included else self._default_reason(name))

    def _fixed_reason(self, name: str) -> str | None:
        header = self._source.headers[name]
        if name.endswith((".bias", "_bias")):
            return "bias"
        if header.dim() not in (2, 3) or header.numel() == 0:
            return "not a matrix"
        if header.dtype not in FLOAT_DTYPES.values():
            return f"of type {self._source.checkpoint.tensors[name].dtype}"
        if self._request.excludes(name):
            return "--exclude"
        return f"its format is {BF16}" if self._formats[name] == BF16 else None

    def _default_reason(self, name: str) -> str | None:
        """Why a tensor is kept unless the user names it."""
        return self._kind_kept(name) or self._spared.get(name)

    def _kind_kept(self, name: str) -> str | None:
        if isinstance(denoiser := self._writer, Denoiser) and name in denoiser.linear:
            kind = patterns.sensitive_kind(name, is_linear=True)
            return kind if name in denoiser.in_blocks else "an input or output layer"
        if self._model and (recipe := self._recipes.get(name)):
            if any(map(self._model.is_output_head, recipe.targets)):
                return "output head"
            is_linear = self._model.is_linear(recipe.targets[0])
            kind = patterns.sensitive_kind(name, is_linear=is_linear)
            return kind or obstacle_in_model(name, self._model, self._formats[name])
        if kind := patterns.sensitive_kind(name):
            return kind
        if not patterns.is_layer(name, self._source.headers[name].shape):
            return _NOT_LINEAR
        return _TRANSPOSED if patterns.is_conv1d(name, self._source.checkpoint.config) else None

    def _keep_layers_whole(self, binding: set[str]) -> None:
        """Readers run a layer of experts in one format, and in one orientation."""
        layers = defaultdict(list)
        for name in self._source.headers:
            if self._source.headers[name].dim() == 3 or name in self._recipes:
                layers[self._experts_of(name)].append(name)
        layers.pop(None, None)
        for names in layers.values():
            if cause := next((n for n in names if n in binding and n in self.kept), None):
                self.kept |= {name: self.kept.get(name, self.kept[cause]) for name in names}
