"""Keeps PyTorch's and transformers' tools from taking one rank's experts for everyone's."""

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

USE_A_MESH = "make ExpertParallel with mesh= in place of group="
FULL_STATE = "full_state_dict=True"
# These libraries' functions of these names write from the main process alone.
_LIBRARIES = ("accelerate", "huggingface_hub", "peft", "transformers")
_SAVERS = ("save_model", "save_pretrained", "save_state")


def ranks_of(group: "dist.ProcessGroup | None") -> set[int]:
    return set(dist.get_process_group_ranks(group or dist.group.WORLD))


def is_trained(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def whole_model_saver(shard: torch.nn.Module) -> str | None:
    """The caller of `state_dict`, if it will write only one rank's result.

    Saving from every rank is correct, and nothing but the call stack tells the two apart.
    """
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        function = frame.f_code.co_name
        # PEFT keeps only what it trains, and gathers DTensors.
        if package == "peft" and (shard.is_distributed or not is_trained(shard)):
            return None
        if function in _SAVERS and package in _LIBRARIES:
            return function
        if function == "_get_model_state_dict" and package == "torch":
            options = frame.f_locals["info"]
            is_wanted = is_trained(shard) or not options.ignore_frozen_params
            return FULL_STATE if options.full_state_dict and is_wanted else None
        frame = frame.f_back
    return None


def _keep_out_of_ddp(parent: torch.nn.Module, name: str, model: Any) -> None:
    """DDP registers its model after it has read what to ignore, and before it broadcasts."""
    if not isinstance(parent, DistributedDataParallel) or name != "module":
        return
    replicas = ranks_of(parent.process_group)
    for path, shard in model.named_modules(remove_duplicate=False):
        if not hasattr(shard, "_expert_ranks"):
            continue
        state = dict((*shard.named_parameters(path), *shard.named_buffers(path)))
        holders, exposed = shard._expert_ranks(), state.keys() - parent.parameters_to_ignore
        if len(holders & replicas) == 1 and (len(replicas) > 1 or not shard.is_distributed):
            continue  # DDP's other ranks hold the same experts.
        if replicas - holders and any(state[key].requires_grad for key in exposed):
            raise ValueError(
                f"DistributedDataParallel spans ranks {sorted(replicas)}, but {path} differs among "
                f"ranks {sorted(holders)}; it can neither synchronize those experts nor leave "
                "them alone. Use fully_shard over the ranks that hold the same experts"
            )
        parent.parameters_to_ignore |= exposed


@functools.cache
def watch_ddp() -> None:
    register_module_module_registration_hook(_keep_out_of_ddp)
