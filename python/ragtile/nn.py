"""Modules over `linear`, `grouped_linear` and `moe`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ragtile import _stored
from ragtile._functional.experts import Experts, check_experts, experts_of
from ragtile._functional.gating import checked_gating
from ragtile._functional.grouped_linear import grouped_linear
from ragtile._functional.linear import check_layer, linear
from ragtile._parallel.expert_parallel import parallel_moe
from ragtile._parallel.mean_gradient import with_mean_gradient
from ragtile._parallel.mesh import checked_mesh
from ragtile._parallel.shard import Shard
from ragtile._tensor.holder import QuantizedModule, frozen
from ragtile._tensor.quantized import Quantized
from ragtile._training.module_cache import cache_weights, cached, gather_in_fp8
from ragtile._training.weight_cache import WeightCache

__all__ = [
    "ExpertParallel",
    "GroupedLinear",
    "QuantizedLinear",
    "cache_weights",
    "cached",
    "gather_in_fp8",
]


class QuantizedLinear(QuantizedModule):
    """`ragtile.linear` as a module, for inference. The arguments are that function's.

    The weight moves with the module and is in its `state_dict`. A cast changes only the bias.
    """

    def __init__(self, weight: Quantized, bias: Tensor | None = None) -> None:
        super().__init__()
        check_layer(weight, bias)
        self.out_features, self.in_features = weight.shape
        self._hold("weight", weight)
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", frozen(bias))

    @property
    def weight(self) -> Quantized:
        return self._held("weight")

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self._held("weight"), self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.weight.format}"
        )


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

    def cache_weights(self, enabled: bool = True, *, automatic: bool = False) -> None:
        """From now on, the weight is quantized only when it changes, and FSDP2 gathers it in FP8.

        Every cache is automatic, whatever that argument says.
        """
        cache_weights(self, "weight", enabled=enabled)

    def forward(self, x: Tensor, offs: Tensor, *, accumulate_into: Tensor | None = None) -> Tensor:
        weight = cached(self, "weight")
        return grouped_linear(x, weight, offs, bias=self.bias, accumulate_into=accumulate_into)

    def extra_repr(self) -> str:
        return (
            f"groups={self.groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )


class ExpertParallel(torch.nn.Module):
    """`ragtile.moe` with its experts split over ranks, in equal ranges.

    The ranks are those of a one-dimensional `mesh`, or of `group`, or else all of them. Every rank
    passes all the experts and keeps a copy of its own; with `sharded=True` it passes only its own.
    Plain tensors become parameters, and `Quantized` weights become buffers. All are DTensors, and
    their gradient is the mean of the ranks'. The other arguments are as in `moe`.
    """

    def __init__(
        self,
        gate_up: Quantized | Tensor,
        down: Quantized | Tensor,
        *,
        group: "dist.ProcessGroup | None" = None,
        mesh: DeviceMesh | None = None,
        sharded: bool = False,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str = "silu",
        clamp: float | None = None,
        up_offset: float = 0.0,
        interleaved: bool = False,
        max_sms: int | None = None,
        activation_format: str | None = None,
        gated: bool = True,
    ) -> None:
        super().__init__()
        gating = checked_gating(activation, clamp, up_offset, interleaved, gated)
        experts = experts_of(
            gate_up, down, (gate_up_bias, down_bias), gating, max_sms, activation_format
        )
        self.group = group
        self._options = experts.gating, experts.max_sms, experts.activation_format
        if isinstance(gate_up, WeightCache) or isinstance(down, WeightCache):
            raise TypeError(
                "gate_up or down is a WeightCache; pass its weight, and call cache_weights"
            )
        check_experts(experts)
        mesh = checked_mesh(mesh, group, down.device)
        count, ranks, rank = down.shape[0], mesh.size(), mesh.get_local_rank()
        if not sharded and count % ranks:
            raise ValueError(
                f"gate_up has {count} experts, which {ranks} ranks cannot share evenly"
            )
        own = slice(None) if sharded else slice(count * rank // ranks, count * (rank + 1) // ranks)
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        self.experts = Shard(own, mesh, gate_up=gate_up, down=down, **biases)
        _stored.open_plain_checkpoints()

    def cache_weights(self, enabled: bool = True, *, automatic: bool = False) -> None:
        """As for `GroupedLinear`. It leaves `Quantized` weights alone."""
        self.experts.cache_weights(enabled)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _stored.distribute_plain_shard(self)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        _stored.distribute_plain_state(self.experts, state, prefix)
        super()._load_from_state_dict(state, prefix, *arguments)

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """All ranks call this together, each with its own tokens, of which there may be none."""
        _stored.distribute_plain_shard(self)  # if it was unpickled before there was a process group
        shard = self.experts
        if hasattr(shard, "reshard"):  # FSDP2 would free the weights as soon as it returns them.
            raise ValueError("fully_shard was applied to layer.experts; apply it to the layer")
        gate_up, down, gate_up_bias, down_bias = shard()
        experts = Experts(gate_up, down, gate_up_bias, down_bias, *self._options)
        group = shard.process_group()

        def run(tokens: Tensor, weights: Tensor) -> Tensor:
            return parallel_moe(experts, tokens, topk_ids, weights, group)

        trains = torch.is_grad_enabled() and any(each.requires_grad for each in shard.parameters())
        if trains and group.size() > 1:
            return with_mean_gradient(run, hidden, topk_weights, group.size())
        return run(hidden, topk_weights)
