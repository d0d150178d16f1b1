"""Decides which tensors are quantized, and gives a reason for each that is not."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from ragtile._checkpoints import patterns
from ragtile._checkpoints.files.checkpoint import FLOAT_DTYPES
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.patterns import matches
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.source import Source
from ragtile._checkpoints.writers import deepseek, gpt_oss
from ragtile._checkpoints.writers.common import Writer
from ragtile._tensor.formats import FP8_128X128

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
        chosen: the others.
        transposed: the chosen stacks that are stored as `[E, K, N]` and become `[E, N, K]`.
        even: for some of the chosen, the dimensions along which all blocks share their scale.
    """

    def __init__(
        self,
        source: Source,
        model: Architecture | None,
        format: str,
        writer: Writer,
        include: Sequence[str],
        exclude: Sequence[str],
    ) -> None:
        self._source, self._model, self._format = source, model, format
        self._recipes = model.recipe_of if model else {}
        self._include, self._exclude = include, exclude
        self._check_patterns()

        # Square blocks are the same either way round, so those stacks stay as readers expect them.
        may_turn = () if format == FP8_128X128 else source.headers
        turned = set(filter(self._is_transposed_stack, may_turn))
        shapes = {n: (h.mT if n in turned else h).shape for n, h in source.headers.items()}
        obstacles = writer.obstacles(shapes, format)
        reasons = {name: self._reason(name) or obstacles.get(name) for name in source.headers}
        self.kept = {name: reason for name, reason in reasons.items() if reason}
        crosswise = {name for name, reason in self.kept.items() if reason == _TRANSPOSED}
        self._keep_layers_whole(obstacles.keys() | turned | crosswise)
        if gpt_oss.serves(source.checkpoint.config.get("model_type"), format):
            self._keep_all_but_stacks()

        causes = set(obstacles.values())
        self.unfit = [name for name, reason in self.kept.items() if reason in causes]
        self.chosen = [name for name in source.headers if name not in self.kept]
        self.transposed = turned - self.kept.keys()
        matrices = (n for n in self.chosen if n in self._recipes and len(shapes[n]) == 2)
        divided = {n: deepseek.evenly_divided(shapes[n]) for n in matrices if writer is deepseek}
        self.even = {name: dims for name, dims in divided.items() if dims}
        if not self.chosen:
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

    def _check_patterns(self) -> None:
        for option, given in (("--include", self._include), ("--exclude", self._exclude)):
            for pattern in given:
                if any(self._matches(name, [pattern]) for name in self._source.headers):
                    continue
                for tied, original in self._tied_weights().items():
                    if matches(tied, [pattern]):
                        raise ValueError(
                            f"{option} {pattern!r} names {tied}, which is tied to {original} and "
                            "has no tensor of its own; tied weights stay unquantized"
                        )
                raise ValueError(
                    f"{option} {pattern!r} matches no tensor; a pattern covers whole parts of "
                    "a name, between dots, and may use *"
                )

    def _tied_weights(self) -> Mapping[str, str]:
        if self._model:
            return self._model.ties
        is_tied = self._source.checkpoint.config.get("tie_word_embeddings")
        return {"lm_head.weight": "the embedding"} if is_tied else {}

    def _matches(self, name: str, given: Sequence[str]) -> bool:
        """Users know a tensor by its stored name, or by its name in the model."""
        targets = self._recipes[name].targets if name in self._recipes else []
        return any(matches(known, given) for known in (name, *targets))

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
        header = self._source.headers[name]
        if name.endswith((".bias", "_bias")):
            return "bias"
        if header.dim() not in (2, 3) or header.numel() == 0:
            return "not a matrix"
        if header.dtype not in FLOAT_DTYPES.values():
            return f"of type {self._source.checkpoint.tensors[name].dtype}"
        if self._matches(name, self._exclude):
            return "--exclude"
        return None if self._matches(name, self._include) else self._default_reason(name)

    def _default_reason(self, name: str) -> str | None:
        """Why a matrix is kept unless `--include` names it."""
        if self._model and (recipe := self._recipes.get(name)):
            if any(map(self._model.is_output_head, recipe.targets)):
                return "output head"
            is_linear = self._model.is_linear(recipe.targets[0])
            kind = patterns.sensitive_kind(name, is_linear=is_linear)
            return kind or obstacle_in_model(name, self._model, self._format)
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

    def _keep_all_but_stacks(self) -> None:
        chosen = [name for name in self._source.headers if name not in self.kept]
        if any(self._experts_of(name) for name in chosen):
            for name in chosen:
                if not (self._experts_of(name) or self._matches(name, self._include)):
                    self.kept[name] = f"{gpt_oss.NAME}'s convention covers only experts"
