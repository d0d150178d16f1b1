"""One rank's experts, as a module's state. Each tensor is a DTensor, sharded along the experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ragtile._functional.weights import Weights
from ragtile._parallel.mesh import as_dtensor, check_own, mesh_on
from ragtile._parallel.shard_guards import check_saver, watch_ddp
from ragtile._tensor.distributed import is_dtensor, local_part
from ragtile._tensor.holder import Held, as_integers, check_bits, encoding_of, part_names
from ragtile._tensor.quantized import Quantized
from ragtile._training.module_cache import cache_weights, cached

_STACKS = ("gate_up", "down")


class QuantizedBuffers(torch.nn.Module):
    """A copy of a stack. Calling it returns that as a `Quantized`."""

    def __init__(self, stack: Quantized) -> None:
        super().__init__()
        self._encoding = encoding_of(stack)
        for name, part in as_integers(stack).items():
            self.register_buffer(name, None if part is None else part.clone())

    def get_extra_state(self) -> object:
        return self._encoding

    def set_extra_state(self, state: object) -> None:
        if state != self._encoding:
            raise ValueError(
                f"the state holds weights in {state}; this module's are {self._encoding}"
            )

    def forward(self) -> Quantized:
        parts = [local_part(getattr(self, part)) for part in part_names(self._encoding)]
        return Held(self._encoding, *parts)


class Shard(torch.nn.Module):
    """Calling it returns both weights and both biases, as `moe` takes them."""

    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self, own: slice, mesh: DeviceMesh, can_train: bool, **tensors: Quantized | Tensor | None
    ) -> None:
        super().__init__()
        watch_ddp()
        self._is_plain = isinstance(tensors["down"], Tensor)
        for name, tensor in tensors.items():
            if isinstance(tensor, Quantized):
                self.add_module(name, QuantizedBuffers(tensor[own]))
            elif tensor is None:
                self.register_parameter(name, None)
            else:
                frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
                trains = can_train and not frozen
                self.register_parameter(
                    name, torch.nn.Parameter(tensor.detach()[own].clone(), trains)
                )
        self.distribute(mesh)

    def distribute(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        for module in self.modules():
            for name, old in list(module.named_parameters(recurse=False)):
                shard = as_dtensor(local_part(old.detach()), mesh)
                new = torch.nn.Parameter(shard, old.requires_grad)
                if is_dtensor(old):  # An optimizer may hold it.
                    torch.utils.swap_tensors(old, new)
                else:
                    setattr(module, name, new)
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, as_dtensor(local_part(buffer), mesh))

    def process_group(self) -> "dist.ProcessGroup":
        group = self._mesh.get_group()
        if (saved := self._mesh.get_coordinate()[0]) != group.rank():  # type: ignore[index]
            raise ValueError(
                f"these are the experts of rank {saved}, but this is rank {group.rank()}; "
                "unpickle each rank's own module"
            )
        return group

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Shard":
        """A DTensor's mesh does not follow it to another kind of device."""
        super()._apply(fn, recurse)
        first = next(iter((*self.parameters(), *self.buffers())))
        if is_dtensor(first) and first.device.type not in ("meta", self._mesh.device_type):
            self.distribute(mesh_on(self._mesh, first.device))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_ddp()

    def _save_to_state_dict(self, *arguments: Any) -> None:
        if self._mesh and self._mesh.size() > 1:
            check_saver()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name, own in (*self.named_parameters(), *self.named_buffers()):
            check_bits(prefix + name, state.get(prefix + name), own)
            check_own(prefix + name, state.get(prefix + name), own)
        super()._load_from_state_dict(state, prefix, *arguments)

    def cache_weights(self, enabled: bool) -> None:
        cache_weights(self, *_STACKS if self._is_plain else (), enabled=enabled)

    def forward(self) -> tuple[Weights, Weights, Tensor | None, Tensor | None]:
        gate_up, down = (
            cached(self, name) if self._is_plain else getattr(self, name)() for name in _STACKS
        )
        return gate_up, down, local_part(self.gate_up_bias), local_part(self.down_bias)
