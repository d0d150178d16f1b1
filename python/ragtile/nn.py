"""Modules over `grouped_linear` and `moe`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ragtile._checks import checked_max_sms
from ragtile._expert_parallel import parallel_moe
from ragtile._gating import checked_gating
from ragtile._linear import grouped_linear
from ragtile._moe import Experts, check_experts
from ragtile._quantized import Quantized
from ragtile._quantized_buffers import QuantizedBuffers
from ragtile._weight_cache import attach_cache, cached_or_plain

__all__ = ["ExpertParallel", "GroupedLinear"]


class GroupedLinear(torch.nn.Module):
    """One `torch.nn.Linear` for each group of rows, initialized in the same way."""

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.groups, self.in_features, self.out_features = groups, in_features, out_features

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(groups, out_features, in_features)
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", parameter(groups, out_features) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(self.in_features, 1) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def cache_weights(self) -> None:
        """Quantizes the weight for all calls until it changes. Call again after each step."""
        attach_cache(self, "weight")

    def forward(self, x: Tensor, offs: Tensor, *, accumulate_into: Tensor | None = None) -> Tensor:
        weight = cached_or_plain(self, "weight")
        return grouped_linear(x, weight, offs, bias=self.bias, accumulate_into=accumulate_into)

    def extra_repr(self) -> str:
        return (
            f"groups={self.groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )


class ExpertParallel(torch.nn.Module):
    """`ragtile.moe` with its experts dealt over a process group, in equal runs by rank.

    Every rank passes all the experts and keeps a copy of its own; with `sharded=True` it passes
    only its own. Plain tensors become parameters, and `Quantized` weights become buffers. The other
    arguments are those of `moe`.
    """

    def __init__(
        self,
        gate_up: Quantized | Tensor,
        down: Quantized | Tensor,
        *,
        group: "dist.ProcessGroup | None" = None,
        sharded: bool = False,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str = "silu",
        clamp: float | None = None,
        up_offset: float = 0.0,
        interleaved: bool = False,
        max_sms: int | None = None,
    ) -> None:
        super().__init__()
        self.group = group
        self._options = (
            checked_gating(activation, clamp, up_offset, interleaved),
            checked_max_sms(max_sms),
        )
        count, _, _ = check_experts(Experts(gate_up, down, gate_up_bias, down_bias, *self._options))
        ranks, rank = (1, 0) if sharded else (dist.get_world_size(group), dist.get_rank(group))
        if count % ranks:
            raise ValueError(
                f"gate_up has {count} experts, which {ranks} ranks cannot share evenly"
            )
        own = slice(rank * count // ranks, (rank + 1) * count // ranks)
        self._trains = isinstance(gate_up, Tensor)
        self.gate_up, self.down = self._keep(gate_up, own), self._keep(down, own)
        self.gate_up_bias = None if gate_up_bias is None else self._keep(gate_up_bias, own)
        self.down_bias = None if down_bias is None else self._keep(down_bias, own)

    def _keep(self, tensor: Quantized | Tensor, own: slice) -> Any:
        if isinstance(tensor, Quantized):
            return QuantizedBuffers(tensor, own)
        return torch.nn.Parameter(tensor.detach()[own].clone(), requires_grad=self._trains)

    def cache_weights(self) -> None:
        """Quantizes plain weights for all calls until they change. Call again after each step."""
        if self._trains:
            attach_cache(self, "gate_up")
            attach_cache(self, "down")

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """All ranks call this together, each with its own tokens, of which there may be none."""
        gate_up, down = (
            cached_or_plain(self, name) if self._trains else getattr(self, name)()
            for name in ("gate_up", "down")
        )
        experts = Experts(gate_up, down, self.gate_up_bias, self.down_bias, *self._options)
        return parallel_moe(experts, hidden, topk_ids, topk_weights, self.group)
