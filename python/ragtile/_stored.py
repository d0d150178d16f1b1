"""Opens what earlier releases stored: pickles of classes that have moved, and plain shards."""

import dataclasses
import functools
import pkgutil
import re
import sys
import weakref
from collections import defaultdict
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ragtile._functional.experts import Settings
from ragtile._functional.gating import checked_gating
from ragtile._parallel.mesh import as_dtensor, mesh_of
from ragtile._tensor.distributed import is_dtensor
from ragtile._tensor.quantized import Quantized

_SHARD = {name: f"ragtile._parallel.shard:{name}" for name in ("QuantizedBuffers", "Shard")}
_GATING = {"Gating": "ragtile._functional.gating:Gating"}
_TRANSFORMERS = "ragtile.integrations.transformers"
_LAYERS = "ragtile.integrations._layers"
_NO_LONGER_USED = "types:SimpleNamespace"
# A pickle names each class by its module. These are the former ones, with today's classes.
_MOVED: dict[str, dict[str, str]] = {
    "ragtile._checkpoints.architecture": {"Architecture": _NO_LONGER_USED},
    "ragtile._checkpoints.recipe": {
        "ModelFacts": _NO_LONGER_USED,
        "Recipe": f"{_TRANSFORMERS}._naming:ModelRecipe",
    },
    "ragtile._gating": _GATING,
    "ragtile._moe": {},
    "ragtile._moe.gating": _GATING,
    "ragtile._moe.shard": _SHARD,
    "ragtile._quantized": {"Quantized": "ragtile._tensor.quantized:Quantized"},
    "ragtile._reuse": {},
    "ragtile._reuse.automatic": {"Reuse": "ragtile._training.module_cache:ModuleCache"},
    "ragtile._reuse.cache": {"AutomaticCache": "ragtile._training.weight_cache:WeightCache"},
    "ragtile._shard": _SHARD,
    "ragtile._weight_cache": {"WeightCache": "ragtile._training.weight_cache:WeightCache"},
    f"{_TRANSFORMERS}._modules": {
        **{
            name: f"{_LAYERS}.quantized:{name}"
            for name in ("QuantizedLinear", "QuantizedExperts", "QuantizedDenseExperts")
        },
        "_UsualGate": f"{_LAYERS}.experts:UsualGate",
        "_WeightInModel": "ragtile:Quantized",
    },
    f"{_TRANSFORMERS}._placement": {"Route": "ragtile._checkpoints.placement:Route"},
    f"{_TRANSFORMERS}._saving": {"Storage": "ragtile._checkpoints.storage:Storage"},
}


def _migrate_recipe(state: dict[str, Any]) -> None:
    state.update(vars(state.pop("model")))


def _migrate_storage(state: dict[str, Any]) -> None:
    reverted, facts = pkgutil.resolve_name(f"{_TRANSFORMERS}._naming:reverted"), state["_facts"]
    revert = functools.partial(reverted, facts.config, facts.parameters, state["_conversions"])
    routes = state["_routes"]
    state.clear()
    state.update(_routes=routes, _revert_others=revert, _recipes=[], _unused={}, _cache_scheme=None)


def _migrate_experts(state: dict[str, Any]) -> None:
    state["expert_map"] = None
    if gating := state.pop("_gating"):
        state["_settings"] = Settings(checked_gating(**gating), 0, state["_activation_format"])
        for bias in ("gate_up_proj_bias", "down_proj_bias"):
            state["_parameters"].setdefault(bias, None)


# The moved classes whose attributes have changed too.
_MIGRATIONS = {
    "Recipe": _migrate_recipe,
    "Storage": _migrate_storage,
    **dict.fromkeys(("QuantizedExperts", "QuantizedDenseExperts"), _migrate_experts),
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(name)
        today = pkgutil.resolve_name(_MOVED[self.__name__][name])

        def migrate(former: Any, state: dict[str, Any]) -> None:
            _MIGRATIONS[name](state)
            former.__class__ = today
            getattr(former, "__setstate__", vars(former).update)(state)

        return type(name, (today,), {"__setstate__": migrate}) if name in _MIGRATIONS else today


def open_moved_classes() -> None:
    sys.modules.update({name: _FormerModule(name) for name in _MOVED})
    torch.serialization.add_safe_globals([(Quantized, "ragtile._quantized.Quantized")])


# Without a mesh, `ExpertParallel` held plain tensors, under a name that gave each rank's experts.
_PLAIN_SHARD = re.compile(r"(?<![^.])experts_(\d+)_to_(\d+)(?![^.])")
# The shards that have taken such tensors, with the plain parameters that an optimizer may hold.
_DISTRIBUTED: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _check_rank(name: str, mesh: Any, count: int) -> None:
    first = mesh.get_local_rank() * count
    if name != (own := f"experts_{first}_to_{first + count - 1}"):
        raise ValueError(
            f"the state holds {name}, but this rank needs {own}; load each rank's own state, "
            "into as many ranks as saved it"
        )


def _first_tensor(shard: torch.nn.Module) -> Any:
    return next(iter((*shard.parameters(), *shard.buffers())))


def distribute_plain_shard(layer: Any) -> None:
    """For an unpickled `ExpertParallel`. Without a process group, it only renames the shard."""
    if "_shard_name" not in vars(layer):
        return
    if layer._shard_name in layer._modules:
        layer.experts = layer._modules.pop(layer._shard_name)
    if getattr(layer.experts, "_mesh", None) is None:
        layer.experts._mesh = None
        if not dist.is_initialized():
            return
        first = _first_tensor(layer.experts)
        mesh = mesh_of(None, first.device)
        _check_rank(layer._shard_name, mesh, len(first))
        _expect_plain_optimizer(layer.experts, dict(layer.experts.named_parameters()))
        layer.experts.distribute(mesh)
        layer.cache_weights(getattr(layer.experts, "_down_cache", None) is not None)
    del layer._shard_name


def distribute_plain_state(shard: Any, state: dict[str, Any], prefix: str) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        name, _, part = key.removeprefix(prefix).partition(".")
        if _PLAIN_SHARD.fullmatch(name):
            _check_rank(name, shard._mesh, len(_first_tensor(shard)) // shard._mesh.size())
            value = state.pop(key)
            is_tensor = isinstance(value, Tensor)
            state[f"{prefix}experts.{part}"] = (
                as_dtensor(value, shard._mesh) if is_tensor else value
            )
            _expect_plain_optimizer(shard, {})


def _expect_plain_optimizer(shard: torch.nn.Module, parameters: dict[str, Any]) -> None:
    former = {name: weakref.ref(parameter) for name, parameter in parameters.items()}
    _DISTRIBUTED.setdefault(shard, {}).update(former)
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_distribute_optimizer)


def _distribute_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """It may have been unpickled with the layer, or have loaded plain moments."""
    for shard, former in _DISTRIBUTED.items():
        for name, parameter in shard.named_parameters():
            if name in former and (plain := former[name]()) is not None:
                for group in optimizer.param_groups:
                    group["params"] = [parameter if p is plain else p for p in group["params"]]
                if plain in optimizer.state:
                    optimizer.state[parameter] = optimizer.state.pop(plain)
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.dim() and not is_dtensor(value):
                    state[key] = as_dtensor(value, shard._mesh)


def _join_plain_shards(metadata: Any) -> None:
    """Lists each rank's plain tensors again, as the chunks of the DTensor that they are today."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

    shards = defaultdict(dict)  # type: ignore[var-annotated]
    for key in metadata.state_dict_metadata:
        if found := _PLAIN_SHARD.search(key):
            shards[_PLAIN_SHARD.sub("experts", key)][int(found[1])] = key
    for name, keys in shards.items():
        entry = metadata.state_dict_metadata[keys[min(keys)]]
        shape = getattr(entry, "size", None)
        if not shape:  # An option or a count of steps is the same on all ranks.
            index = MetadataIndex(keys[min(keys)], shape)
            metadata.storage_data[MetadataIndex(name, shape)] = metadata.storage_data[index]
        else:
            origin, chunks = [0] * len(shape), []
            for first, key in keys.items():
                chunks.append(ChunkStorageMetadata(torch.Size([first, *origin[1:]]), shape))
                stored = metadata.storage_data[MetadataIndex(key, origin)]
                metadata.storage_data[MetadataIndex(name, chunks[-1].offsets)] = stored
            whole = torch.Size([max(keys) + shape[0], *shape[1:]])
            entry = dataclasses.replace(entry, size=whole, chunks=chunks)
        metadata.state_dict_metadata.setdefault(name, entry)


@functools.cache
def open_plain_checkpoints() -> None:
    """`checkpoint.load` has no hook for renamed keys, so this wraps its reader's method."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    read = FileSystemReader.read_metadata

    @functools.wraps(read)
    def read_metadata(*arguments: Any, **options: Any) -> Any:
        metadata = read(*arguments, **options)
        _join_plain_shards(metadata)
        return metadata

    FileSystemReader.read_metadata = read_metadata  # type: ignore[method-assign]
