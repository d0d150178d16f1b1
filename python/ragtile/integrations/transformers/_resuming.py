"""Loads a state dict that has a checkpoint's names, as `Trainer` passes it, into plain experts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ragtile._checkpoints.architecture import Architecture
from ragtile.integrations.transformers._implementation import uses_ragtile
from ragtile.integrations.transformers._storage import sources_of
from ragtile.integrations.transformers._wrapping import Method


def _in_own_names(model: Any, given: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    own = model.state_dict()
    if given.keys() <= own.keys():
        return given
    shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in own.items()}
    result = dict(given)
    for recipe in Architecture(model, revert_weight_conversion(model, shapes)).recipes:
        found = {name: given[name] for name in recipe.sources if name in given}
        if found.keys() <= own.keys():
            continue
        for name in found:
            del result[name]
        if len(found) < len(recipe.sources):  # A shard may end in the middle of a layer's experts.
            current = sources_of(recipe, own)
            found = current | {name: found[name].to(current[name]) for name in found}
        result |= recipe.convert(found[name] for name in recipe.sources)
    return result


def load_state_dict(
    original: Method, model: Any, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    if not getattr(model, "is_quantized", False) and uses_ragtile(model):
        state_dict = _in_own_names(model, state_dict)
    return original(model, state_dict, *args, **kwargs)
