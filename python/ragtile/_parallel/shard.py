"""One rank's experts, as a module's state."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ragtile._functional.weights import Weights
from ragtile._parallel.shard_guards import (
    FULL_STATE,
    USE_A_MESH,
    ranks_of,
    watch_ddp,
    whole_model_saver,
)
from ragtile._tensor.holder import as_integers, encoding_of, from_integers
from ragtile._tensor.quantized import Quantized
from ragtile._training.automatic import cache_parameter
from ragtile._training.cache import is_dtensor, local_part
from ragtile._training.weight_cache import cached_or_plain

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def _as_dtensor(local: Tensor, mesh: "DeviceMesh") -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(local.detach().contiguous(), mesh, [Shard(0)], run_check=False)


class QuantizedBuffers(torch.nn.Module):
    """A copy of some matrices of a stack. Calling it returns them as a `Quantized`."""

    data: Tensor
    scales: Tensor
    global_scale: Tensor | None

    def __init__(self, stack: Quantized, matrices: slice) -> None:
        super().__init__()
        self._encoding = encoding_of(stack)
        for name, part in as_integers(stack[matrices]).items():
            self.register_buffer(name, None if part is None else part.clone())

    def get_extra_state(self) -> object:
        return self._encoding

    def set_extra_state(self, state: object) -> None:
        if state != self._encoding:
            raise ValueError(
                f"the state holds weights in {state}; this module's are {self._encoding}"
            )

    def forward(self) -> Quantized:
        parts = map(local_part, (self.data, self.scales, self.global_scale))
        return from_integers(self._encoding, *parts)


class Shard(torch.nn.Module):
    """Calling it returns both weights and both biases, as `moe` takes them."""

    # Modules that release 0.1 pickled have neither.
    _group: "dist.ProcessGroup | None" = None
    _mesh: "DeviceMesh | None" = None

    def __init__(
        self,
        own: slice,
        gate_up: Quantized | Tensor,
        down: Quantized | Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        group: "dist.ProcessGroup | None",
        mesh: "DeviceMesh | None",
    ) -> None:
        super().__init__()
        watch_ddp()
        self._group, self._mesh = group, mesh
        self._is_plain = isinstance(gate_up, Tensor)

        def parameter(tensor: Tensor) -> torch.nn.Parameter:
            frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
            return torch.nn.Parameter(tensor.detach()[own].clone(), self._is_plain and not frozen)

        self.gate_up, self.down = (
            QuantizedBuffers(weights, own) if isinstance(weights, Quantized) else parameter(weights)
            for weights in (gate_up, down)
        )
        self.gate_up_bias, self.down_bias = (
            None if bias is None else parameter(bias) for bias in (gate_up_bias, down_bias)
        )
        if mesh is not None:
            self._distribute(mesh)

    def _distribute(self, mesh: "DeviceMesh") -> None:
        for module in self.modules():
            for name, own in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(_as_dtensor(own, mesh), own.requires_grad))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, _as_dtensor(buffer, mesh))

    @property
    def is_distributed(self) -> bool:
        """Whether its tensors are DTensors."""
        return self._mesh is not None

    def process_group(self) -> "dist.ProcessGroup | None":
        return self._group if self._mesh is None else self._mesh.get_group()

    def _expert_ranks(self) -> set[int]:
        return ranks_of(self.process_group())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_ddp()

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` installs its shards through this."""
        if self._mesh is None and is_dtensor(value):
            shared = self._expert_ranks() & set(value.device_mesh.mesh.flatten().tolist())
            if len(shared) > 1:
                raise ValueError(
                    f"ranks {sorted(shared)} hold different experts, which sharding {name} among "
                    "them would mix; pass the experts to fully_shard as ignored_params"
                )
        super().__setattr__(name, value)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        saver = whole_model_saver(self)
        if self._mesh is None and saver is not None and len(self._expert_ranks()) > 1:
            raise ValueError(f"{saver} would keep only one rank's experts; {USE_A_MESH}")
        if self._mesh is not None and saver not in (None, FULL_STATE):
            advice = "pass it" if saver == "save_pretrained" else "save"
            raise ValueError(
                f"{saver} cannot gather the ranks' experts; {advice} a state_dict from "
                f"torch.distributed.checkpoint's get_model_state_dict, with {FULL_STATE}"
            )
        super()._save_to_state_dict(*arguments)

    def adopt(self, state: dict[str, Any], prefix: str, own_prefix: str) -> None:
        """Prepares a layer's state, whose keys may name this rank's experts with `own_prefix`."""
        own = [key for key in state if key.startswith(prefix + own_prefix)]
        others = [key for key in state if key.startswith(prefix + "experts_") and key not in own]
        if others and not own:  # Without `strict`, the experts would keep their initial values.
            raise ValueError(
                f"the state holds {others[0]}, but this rank needs {prefix}{own_prefix}*; load "
                "each rank's own state, into as many ranks as saved it"
            )
        if self._mesh is not None:
            for key in own:
                value = state.pop(key)
                name = f"{prefix}experts.{key.removeprefix(prefix + own_prefix)}"
                state[name] = _as_dtensor(value, self._mesh) if isinstance(value, Tensor) else value

    def cache_weights(self, enabled: bool, automatic: bool = False) -> None:
        if self._is_plain:
            for name in ("gate_up", "down"):
                cache_parameter(self, name, enabled, automatic or self.is_distributed)

    def forward(self) -> tuple[Weights, Weights, Tensor | None, Tensor | None]:
        gate_up, down = (
            local_part(cached_or_plain(self, name)) if self._is_plain else getattr(self, name)()
            for name in ("gate_up", "down")
        )
        return gate_up, down, local_part(self.gate_up_bias), local_part(self.down_bias)
