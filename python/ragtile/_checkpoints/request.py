"""Applies the patterns of `--set`, `--include` and `--exclude` to a model's tensors."""

from collections.abc import Callable, Mapping

from ragtile._checkpoints.choices import Choices
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.patterns import matches
from ragtile._checkpoints.source import Source


class Request:
    """Raises `ValueError` for a pattern that matches nothing."""

    def __init__(self, source: Source, model: Architecture | None, choices: Choices) -> None:
        self._source, self._model, self.format = source, model, choices.format
        self._set = [self._named("--set", pattern) for pattern in choices.formats]
        self._formats = {
            name: format
            for names, format in zip(self._set, choices.formats.values(), strict=True)
            for name in names
        }
        self._include = {n for each in choices.include for n in self._named("--include", each)}
        self._exclude = {n for each in choices.exclude for n in self._named("--exclude", each)}

    def format_of(self, name: str) -> str:
        """The last pattern that matches wins."""
        return self._formats.get(name, self.format)

    def names_format(self, name: str) -> bool:
        return name in self._formats or name in self._include

    def excludes(self, name: str) -> bool:
        return name in self._exclude

    def included(self, reason_to_keep: Callable[[str], str | None]) -> set[str]:
        """`--set lm_head=...` can only mean to quantize it, but `layers.0` leaves its router."""
        only_kept = (names for names in self._set if all(map(reason_to_keep, names)))
        return self._include.union(*only_kept)

    def _named(self, option: str, pattern: str) -> list[str]:
        if names := [name for name in self._source.headers if self._matches(name, pattern)]:
            return names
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

    def _matches(self, name: str, pattern: str) -> bool:
        """Users know a tensor by its stored name, or by its name in the model."""
        recipe = self._model.recipe_of.get(name) if self._model else None
        return any(
            matches(known, [pattern]) for known in (name, *(recipe.targets if recipe else ()))
        )

    def _tied_weights(self) -> Mapping[str, str]:
        if self._model:
            return self._model.ties
        is_tied = self._source.checkpoint.config.get("tie_word_embeddings")
        return {"lm_head.weight": "the embedding"} if is_tied else {}
