"""Takes a model's experts past transformers' loader, from the files to an expert cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import logging
from transformers.integrations.accelerate import check_and_set_device_map

import ragtile
from ragtile.checkpoints import Loading
from ragtile.integrations._layers.experts import has_stacks, holds_transposed, stack_names
from ragtile.integrations._layers.quantized import (
    QuantizedExperts,
    cached_experts,
    experts_class,
    fused_options,
)
from ragtile.integrations._pool import (
    LayerShape,
    check_host_memory,
    free_bytes,
    make_cache,
    share_in_words,
    size_of_all,
)
from ragtile.integrations._wrapping import Method

OPTION = "expert_cache"
_LOG = logging.get_logger("transformers.ragtile")
_UNFUSED = "its experts run as separate products, for their gating, their norm or their formats"


def cache_device(device_map: Any) -> torch.device:
    """Unless `device_map` names one, it is the GPU, if ragtile has one to run on."""
    device_map = check_and_set_device_map(device_map)
    if not isinstance(device_map, dict):
        device_map = {"": "cuda" if ragtile.gemm_kernels("cuda") else "cpu"}
    places = set(device_map.values())
    devices = {torch.empty(0, device=place).device for place in places - {"disk"}}
    if "disk" in places or len(devices) != 1:
        raise ValueError(
            f"{OPTION} needs the rest of the model on one device, but device_map has "
            f"{', '.join(sorted(map(str, places)))}"
        )
    return devices.pop()


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"{OPTION} cannot hold {name}, because {reason}")


def _from_plain(name: str, experts: Any) -> QuantizedExperts:
    stacks = {stack: getattr(experts, stack) for stack in stack_names(experts)}
    if holds_transposed(experts):
        raise _refusal(name, "it is unquantized and transposed; give a format, such as 'mxfp4'")
    if (dtype := stacks["down_proj"].dtype) != torch.bfloat16:
        raise _refusal(name, f"it is {dtype}; give dtype=torch.bfloat16, or a format")
    if fused_options(experts, stacks) is None:
        raise _refusal(name, _UNFUSED)
    return experts_class(experts)(experts, stacks, "bfloat16")


def _top_k(model: Any, name: str) -> int:
    block = model.get_submodule(name.rpartition(".")[0])
    found = [getattr(module, "top_k", None) for module in (block, *block.children())]
    config = model.config.get_text_config()
    found += [getattr(config, key, None) for key in ("num_experts_per_tok", "top_k_experts")]
    return next((count for count in found if isinstance(count, int)), 1)


def _expert_layers(model: Any) -> dict[str, QuantizedExperts]:
    layers = {}
    for name, module in list(model.named_modules()):
        if isinstance(module, QuantizedExperts):
            if not module.is_fused:
                raise _refusal(name, _UNFUSED)
            layers[name] = module
        elif has_stacks(module):
            layers[name] = _from_plain(name, module)
            model.set_submodule(name, layers[name])
    if not layers:
        raise ValueError(f"{OPTION} is given, but {type(model).__name__} has no stacks of experts")
    return layers


class Caching:
    """Checks the memory and makes the pool while the model is still on the meta device.

    Attributes:
        keys: the entries of the state dict that the loader must leave to `fill`.
    """

    def __init__(self, loading: Loading, nbytes: int, device: torch.device) -> None:
        self._loading, model = loading, loading.model.model
        self._layers, before = _expert_layers(model), set(model.state_dict())
        self._shapes = shapes = [
            LayerShape(*layer.drop_stacks(), _top_k(model, name))
            for name, layer in self._layers.items()
        ]
        self.keys = before - model.state_dict().keys()
        check_host_memory(OPTION, shapes)
        rest = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        room = None if (free := free_bytes(device)) is None else free - rest
        self._cache = make_cache(OPTION, min(nbytes, size_of_all(shapes)), shapes, device, room)

    def fill(self, model: Any, release: Callable[[], object]) -> None:
        """`release` gives the memory of each layer's first copy back to the system."""
        for name, layer in self._layers.items():
            stacks = (self._loading.read(f"{name}.{stack}") for stack in layer.stack_names)
            layer.keep_cached(*self._cache.add(*(stack.to("cpu") for stack in stacks)))
            release()
        model.expert_cache = self._cache
        _LOG.info("%s", share_in_words(self._cache, self._shapes))


def check_move(
    original: Method, model: Any, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """The experts would refuse too, but only once the layers before them had moved."""
    if isinstance(vars(model).get(OPTION), ragtile.ExpertCache):
        for layer in cached_experts(model)[:1]:
            layer._apply(change)
    return original(model, change, *args, **kwargs)
