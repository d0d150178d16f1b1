"""Refuses a checkpoint that lacks a part of its model."""

import re
from collections.abc import Sequence

from ragtile._checkpoints.architecture import Architecture
from ragtile._checkpoints.readers.common import layer_of
from ragtile._tensor.quantized import Quantized
from ragtile.integrations.transformers._placement import Route, Weights

_NAMES_SHOWN = 12


def check_complete(
    architecture: Architecture, weights: Weights, routes: Sequence[Route], *, for_new_task: bool
) -> None:
    """transformers would make up what is missing, and only log it.

    A class for another task than the checkpoint's, such as a classifier, gets a new head.
    """
    model = architecture.model
    ties = model.all_tied_weights_keys
    filled = {ties.get(name, name) for name in architecture.filled}
    replaced = {layer_of(name) for route in routes for name in route.held}
    optional = [*model._keys_to_ignore_on_load_missing, *model._keys_to_ignore_on_save]

    if for_new_task and model.base_model is not model:
        optional.append(rf"^(?!{model.base_model_prefix}\.)")

    def is_optional(name: str) -> bool:
        is_needed = architecture.is_output_head(name) or layer_of(name) in replaced
        return not is_needed and any(re.search(pattern, name) for pattern in optional)

    names = (name for name in architecture.facts.parameters if ties.get(name, name) not in filled)
    if missing := [name for name in names if not is_optional(name)]:
        problem = f"the checkpoint has nothing for {', '.join(missing[:_NAMES_SHOWN])}"
        if len(missing) > _NAMES_SHOWN:
            problem += f" and {len(missing) - _NAMES_SHOWN} more"
        if strays := [n for n in architecture.unused if isinstance(weights.headers[n], Quantized)]:
            problem += f", and {type(model).__name__} has no place for its quantized {strays[0]}"
        raise ValueError(problem)
