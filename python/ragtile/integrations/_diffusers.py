"""What a model's own class in diffusers says about its layers."""

from collections.abc import Collection
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import nn


def linear_weights(settings: dict[str, Any], stored: Collection[str]) -> tuple[set[str], set[str]]:
    """Those of a config.json's model, and those of them that are in its repeated blocks.

    Raises `ValueError` unless diffusers can load these stored tensors from a single file.
    """
    name = str(settings["_class_name"])
    loadable = tuple(getattr(diffusers, each) for each in SINGLE_FILE_LOADABLE_CLASSES)
    kind: Any = getattr(diffusers, name, object)
    if not issubclass(kind, loadable):
        raise ValueError(f"it cannot load a {name} from a single file")
    with torch.device("meta"):
        model = kind.from_config(settings)
    if strays := model.state_dict().keys() ^ set(stored):
        raise ValueError(f"the tensors are not those of {name}, as {min(strays)} shows")

    modules = dict(model.named_modules())
    blocks = tuple(
        f"{own}." for own, module in modules.items() if isinstance(module, nn.ModuleList)
    )
    linear = {f"{own}.weight" for own, module in modules.items() if type(module) is nn.Linear}
    return linear, {weight for weight in linear if weight.startswith(blocks)}
