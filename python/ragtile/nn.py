"""Modules over `linear`, `grouped_linear` and `moe`."""

import warnings
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ragtile._functional.experts import Experts, check_experts, experts_of
from ragtile._functional.gating import checked_gating
from ragtile._functional.grouped_linear import grouped_linear
from ragtile._functional.linear import check_layer, linear
from ragtile._parallel.expert_parallel import parallel_moe
from ragtile._parallel.mean_gradient import with_mean_gradient
from ragtile._parallel.shard import Shard
from ragtile._parallel.shard_guards import USE_A_MESH, is_trained
from ragtile._tensor.holder import QuantizedModule, frozen
from ragtile._tensor.quantized import Quantized
from ragtile._training.automatic import cache_parameter, gather_in_fp8
from ragtile._training.weight_cache import WeightCache, cached_or_plain

__all__ = ["ExpertParallel", "GroupedLinear", "QuantizedLinear", "gather_in_fp8"]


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
        """Quantizes the weight for all calls until it changes. Call again after each step.

        With `automatic`, one call is enough, and FSDP2 gathers the weight in FP8.
        """
        cache_parameter(self, "weight", enabled, automatic)

    def forward(self, x: Tensor, offs: Tensor, *, accumulate_into: Tensor | None = None) -> Tensor:
        weight = cached_or_plain(self, "weight")
        return grouped_linear(x, weight, offs, bias=self.bias, accumulate_into=accumulate_into)

    def extra_repr(self) -> str:
        return (
            f"groups={self.groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )


class ExpertParallel(torch.nn.Module):
    """`ragtile.moe` with its experts split over a process group, in equal ranges by rank.

    Every rank passes all the experts and keeps a copy of its own; with `sharded=True` it passes
    only its own. Plain tensors become parameters, and `Quantized` weights become buffers.

    To train, pass a one-dimensional `mesh` in place of `group`. The tensors are then DTensor shards
    with the same names on all ranks, and their gradient is the mean of the ranks', not the sum.
    The other arguments are as in `moe`.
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
        count = down.shape[0]
        members = group if mesh is None else _group_of(mesh, group)
        ranks, rank = dist.get_world_size(members), dist.get_rank(members)
        if rank < 0:
            raise ValueError("this process is not in group; only its ranks may make the module")
        if not sharded and count % ranks:
            raise ValueError(
                f"gate_up has {count} experts, which {ranks} ranks cannot share evenly"
            )
        each = count if sharded else count // ranks
        first = rank * each
        own = slice(None) if sharded else slice(first, first + each)
        # Under one name, a distributed checkpoint would take plain tensors for replicas.
        self._shard_name = f"experts_{first}_to_{first + each - 1}"
        shard = Shard(own, gate_up, down, gate_up_bias, down_bias, group, mesh)
        self._modules[self._shard_name if mesh is None else "experts"] = shard

    @property
    def experts(self) -> Shard:
        """This rank's `gate_up`, `down`, `gate_up_bias` and `down_bias`."""
        shard = self._modules.get("experts") or self._modules[self._shard_name]
        return cast(Shard, shard)

    def cache_weights(self, enabled: bool = True, *, automatic: bool = False) -> None:
        """Quantizes plain weights for all calls until they change. Call again after each step.

        With `automatic` or a mesh, one call is enough, and FSDP2 gathers the weights in FP8.
        """
        self.experts.cache_weights(enabled, automatic)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self.experts.adopt(state, prefix, self._shard_name + ".")
        super()._load_from_state_dict(state, prefix, *arguments)

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """All ranks call this together, each with its own tokens, of which there may be none."""
        shard = self.experts
        if hasattr(shard, "reshard"):  # FSDP2 would free the weights as soon as it returns them.
            raise ValueError("fully_shard was applied to layer.experts; apply it to the layer")
        gate_up, down, gate_up_bias, down_bias = shard()
        experts = Experts(gate_up, down, gate_up_bias, down_bias, *self._options)
        group = shard.process_group() if shard.is_distributed else self.group

        def run(tokens: Tensor, weights: Tensor) -> Tensor:
            return parallel_moe(experts, tokens, topk_ids, weights, group)

        if torch.is_grad_enabled() and (ranks := dist.get_world_size(group)) > 1:
            if shard.is_distributed and is_trained(shard):
                return with_mean_gradient(run, hidden, topk_weights, ranks)
            if is_trained(shard):
                warnings.warn(
                    "each rank's experts are plain parameters, so clip_grad_norm_ would give each "
                    f"rank a different norm; to train, {USE_A_MESH}",
                    stacklevel=1,
                )
        return run(hidden, topk_weights)


def _group_of(mesh: DeviceMesh, group: "dist.ProcessGroup | None") -> "dist.ProcessGroup":
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is of type {type(mesh).__name__}; it must be a DeviceMesh")
    if group is not None:
        raise ValueError("both group and mesh are given; pass only one")
    if mesh.ndim != 1:
        raise ValueError(
            f"mesh has {mesh.ndim} dimensions; pass the one that splits the experts, as mesh['ep']"
        )
    return mesh.get_group()
