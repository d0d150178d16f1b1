"""Gives a loaded model's weights the names, shapes and convention of a checkpoint again."""

import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ragtile._checkpoints import advice
from ragtile._checkpoints.architecture import Architecture
from ragtile._checkpoints.convention import Convention
from ragtile._checkpoints.files import Json
from ragtile._checkpoints.source import Headers
from ragtile._checkpoints.writers import compressed_tensors
from ragtile._tensor.holder import encoding_of, from_integers
from ragtile._tensor.quantized import Quantized
from ragtile.integrations.transformers._placement import Route


class Storage:
    """Attributes:
    marker: the saved model's `quantization_config`. It is empty if all weights were decoded.
    """

    def __init__(self, model: Architecture, headers: Headers, routes: Sequence[Route]) -> None:
        self._routes, self._facts, self._conversions = routes, model.facts, model.conversions
        routed = {name: headers[name] for route in routes for name in route.recipe.sources}
        plain = {name: torch.empty(headers[name].shape, device="meta") for name in model.recipe_of}
        config = {"model_type": model.facts.config.model_type}
        self._convention: Convention | None = None
        self._warnings: list[str] = []
        self.marker: Json = {}
        if routes:
            self._convention = convention = Convention(plain | routed, model, config, "huggingface")
            self._warnings = list(advice.misread(plain | routed, model, convention.writer))
            self.marker = convention.marker() or {}
            if convention.writer is compressed_tensors:  # Others keep plain experts as stacks.
                self._conversions = model.conversions + model.joins

    def tensors(self, model: Any) -> dict[str, Tensor]:
        for warning in self._warnings:
            warnings.warn(warning, stacklevel=4)
        state = remove_tied_weights_from_state_dict(model.state_dict(), model)
        for name in model._keys_to_ignore_on_save or ():
            state.pop(name, None)
        for name, tensor in state.items():
            if tensor.is_meta:
                state[name] = load_offloaded_parameter(model, name)
        stored: dict[str, Any] = {}
        for route in self._routes:
            stored |= route.store([_pop(state, *item) for item in route.held.items()])
        original = SimpleNamespace(
            config=model.config,
            get_parameter=self._facts.get_parameter,
            _weight_conversions=self._conversions,
        )
        stored |= revert_weight_conversion(original, state)
        if not self._convention:
            return stored
        packed = (self._convention.pack(name, weight) for name, weight in stored.items())
        # safetensors refuses views of one tensor.
        return {name: _alone(part) for parts in packed for name, part in parts.items()}


def _pop(state: dict[str, Tensor], name: str, header: Quantized) -> Quantized:
    if f"{name}_data" not in state:
        raise ValueError(f"the model cannot be saved, because its quantized {name} is gone")
    data, scales = (state.pop(f"{name}_{part}") for part in ("data", "scales"))
    global_scale = state.pop(f"{name}_global_scale", None)
    return from_integers(encoding_of(header), data, scales, global_scale)


def _alone(part: Tensor) -> Tensor:
    return part if part.nbytes == part.untyped_storage().nbytes() else part.clone()
