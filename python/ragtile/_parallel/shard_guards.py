"""Keeps PyTorch's and transformers' tools from taking one rank's experts for everyone's."""

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

# These libraries' functions of these names write from the main process alone.
_LIBRARIES = ("accelerate", "huggingface_hub", "peft", "transformers")
_SAVERS = ("save_model", "save_pretrained", "save_state")


def check_saver() -> None:
    """Refuses a caller of `state_dict` that will write only one rank's result.

    Saving from every rank is correct, and nothing but the call stack tells the two apart.
    """
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        function = frame.f_code.co_name
        if package == "peft" or (package, function) == ("torch", "_get_model_state_dict"):
            return  # These gather DTensors, or hand them on.
        if function in _SAVERS and package in _LIBRARIES:
            advice = "pass it" if function == "save_pretrained" else "save"
            raise ValueError(
                f"{function} cannot gather the ranks' experts; {advice} a state_dict from "
                "torch.distributed.checkpoint's get_model_state_dict, with full_state_dict=True"
            )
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
