"""Keeps PyTorch's and transformers' tools from taking one rank's experts for everyone's."""

import functools
import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ragtile._tensor.distributed import is_dtensor

# These libraries' functions of these names write from the main process alone.
_LIBRARIES = ("accelerate", "huggingface_hub", "peft", "transformers")
_SAVERS = ("save_model", "save_pretrained", "save_state")


def _cannot_gather(saver: str) -> ValueError:
    advice = "pass it" if saver == "save_pretrained" else "save"
    return ValueError(
        f"{saver} cannot gather the ranks' experts; {advice} a state_dict from "
        "torch.distributed.checkpoint's get_model_state_dict, with full_state_dict=True"
    )


@functools.cache
def _watch_given_states(modeling: Any) -> None:
    """`save_pretrained` would delete the folder's old shards, and then fail on a DTensor."""
    last_step = modeling.remove_tied_weights_from_state_dict

    @functools.wraps(last_step)
    def checked(state_dict: dict[str, Any], model: torch.nn.Module) -> Any:
        shards = tuple(f"{path}." for path, m in model.named_modules() if hasattr(m, "_is_plain"))
        if any(key.startswith(shards) and is_dtensor(state_dict[key]) for key in state_dict):
            raise _cannot_gather("save_pretrained")
        return last_step(state_dict, model)

    modeling.remove_tied_weights_from_state_dict = checked


def check_saver() -> None:
    """Refuses a caller of `state_dict` that will write only one rank's result.

    Saving from every rank is correct, and nothing but the call stack tells the two apart.
    """
    modeling = sys.modules.get("transformers.modeling_utils")
    if hasattr(modeling, "remove_tied_weights_from_state_dict"):  # Any version may be installed.
        _watch_given_states(modeling)
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        function = frame.f_code.co_name
        if package == "peft" or (package, function) == ("torch", "_get_model_state_dict"):
            return  # These gather DTensors, or hand them on.
        if function in _SAVERS and package in _LIBRARIES:
            raise _cannot_gather(function)
        frame = frame.f_back


def _keep_out_of_ddp(parent: torch.nn.Module, name: str, model: Any) -> None:
    """DDP registers its model after it has read what to ignore, and before it broadcasts."""
    if not isinstance(parent, DistributedDataParallel) or name != "module":
        return
    replicas = set(dist.get_process_group_ranks(parent.process_group))
    for path, shard in model.named_modules(remove_duplicate=False):
        if not hasattr(shard, "_is_plain"):
            continue
        state = dict((*shard.named_parameters(path), *shard.named_buffers(path)))
        holders, exposed = (
            set(shard._mesh.mesh.tolist()),
            state.keys() - parent.parameters_to_ignore,
        )
        if len(holders & replicas) == 1 and len(replicas) > 1:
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
