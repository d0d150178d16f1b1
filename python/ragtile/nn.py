"""Modules over `linear`, `grouped_linear` and `moe`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ragtile import _stored
from ragtile._functional import experts as _layer
from ragtile._functional.expert_cache import CachedStack, ExpertCache, unwrapped
from ragtile._functional.grouped_linear import grouped_linear
from ragtile._functional.linear import check_layer, run_checked_layer
from ragtile._functional.moe import run_experts
from ragtile._functional.shared import SharedPair, checked_shared
from ragtile._functional.weights import Weights
from ragtile._ops.moe import Routing
from ragtile._parallel.expert_parallel import parallel_moe
from ragtile._parallel.mean_gradient import with_mean_gradient
from ragtile._parallel.mesh import checked_mesh
from ragtile._parallel.shard import Shard
from ragtile._tensor.formats import BFLOAT16
from ragtile._tensor.holder import QuantizedModule, frozen
from ragtile._tensor.quantized import Quantized, check_quantized
from ragtile._training.module_cache import cache_weights, cached, gather_in_fp8
from ragtile._training.weight_cache import WeightCache

__all__ = [
    "ExpertParallel",
    "Experts",
    "GroupedLinear",
    "QuantizedLinear",
    "QuantizedModule",
    "cache_weights",
    "cached",
    "gather_in_fp8",
]


class QuantizedLinear(QuantizedModule):
    """`ragtile.linear` as a module. The arguments are that function's.

    The weight moves with the module and is in its `state_dict`. A cast changes only the bias.
    """

    _activation_format: str | None = None  # Older pickles have none.

    def __init__(
        self, weight: Quantized, bias: Tensor | None = None, *, activation_format: str | None = None
    ) -> None:
        super().__init__()
        check_quantized("weight", weight)
        check_layer(weight, bias, activation_format)
        self._activation_format = activation_format
        self.out_features, self.in_features = weight.shape
        self.hold("weight", weight)
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", frozen(bias))

    @property
    def weight(self) -> Quantized:
        return self.held("weight")

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self._held("weight"), self._tensor("bias")
        return run_checked_layer(x, weight, bias, self._activation_format)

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


def _checked_experts(
    gate_up: Weights,
    down: Weights,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    clamp: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    max_sms: int | None = None,
    activation_format: str | None = None,
    gated: bool = True,
) -> _layer.Experts:
    if isinstance(gate_up, WeightCache) or isinstance(down, WeightCache):
        raise TypeError("gate_up or down is a WeightCache; pass its weight, and call cache_weights")
    settings = _layer.checked_settings(
        activation, clamp, up_offset, interleaved, max_sms, activation_format, gated
    )
    experts = _layer.Experts(gate_up, down, gate_up_bias, down_bias, settings)
    _layer.check_experts(experts)
    return experts


def _holding(name: str, stack: Any) -> QuantizedModule:
    """A module with the state that `Experts` has for one resident stack."""
    module = QuantizedModule()
    if isinstance(stack, Quantized):
        module.hold(name, stack)
    else:
        module.register_parameter(name, frozen(stack))
    return module


class Experts(QuantizedModule):
    """`ragtile.moe` as a module on one device. The arguments and options are that function's.

    `Quantized` weights are held as in `QuantizedLinear`. Plain weights and biases become parameters
    that share their memory, and a parameter stays the one that it is. A pair from `ExpertCache.add`
    has the same entries in the state, as copies on the host, and cannot leave the cache's device.
    """

    # A subclass may keep the stacks under other names. Their biases' names add `_bias`.
    stack_names = "gate_up", "down"
    expert_map: Tensor | None
    _cached: tuple[CachedStack, CachedStack] | None = None

    def __init__(
        self,
        gate_up: Quantized | Tensor | CachedStack,
        down: Quantized | Tensor | CachedStack,
        *,
        expert_map: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(down, CachedStack) and down.format == BFLOAT16:
            options["activation_format"] = options.get("activation_format") or BFLOAT16
        experts = _checked_experts(*unwrapped(gate_up, down), **options)
        if isinstance(gate_up, CachedStack) and isinstance(down, CachedStack):
            self._cached = gate_up, down
        self._settings = experts.settings
        names = *self.stack_names, *(f"{name}_bias" for name in self.stack_names)
        values = gate_up, down, experts.gate_up_bias, experts.down_bias
        for name, value in zip(names, values, strict=True):
            if isinstance(value, CachedStack):
                continue
            if isinstance(value, Quantized):
                self.hold(name, value)
            elif value is None or isinstance(value, torch.nn.Parameter):
                self.register_parameter(name, value)
            else:
                parameter = torch.nn.Parameter(value.detach(), experts.can_train())
                self.register_parameter(name, parameter)
        self.register_buffer("expert_map", expert_map)

    def __getattr__(self, name: str) -> Any:
        if self._cached and name in self.stack_names:
            return self._cached[self.stack_names.index(name)]
        is_held = name in vars(self).get("_encodings", ())
        return self.held(name) if is_held else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._cached and name in self.stack_names:
            raise TypeError(f"{name} is in an expert cache; give it new values by {name}.copy_")
        if name in vars(self).get("_encodings", ()):
            self.hold(name, value)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self._cached:
            device = self._cached[0].device
            if (wanted := fn(torch.empty(0, device=device)).device) != device:
                raise RuntimeError(
                    f"the experts are in an expert cache on {device}, so they cannot move to "
                    f"{wanted}; make the cache there, and load them again"
                )
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, stack in zip(self.stack_names, self._cached or (), strict=False):
            ExpertCache.check_host_memory(stack.nbytes)
            state.update(_holding(name, stack.cpu()).state_dict(prefix=prefix))
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state, prefix, *arguments)
        if not self._cached:
            return
        *_, missing, unexpected, errors = arguments
        views: Any = unwrapped(*self._cached)
        for name, stack, view in zip(self.stack_names, self._cached, views, strict=True):
            keys = _holding(name, view.to("meta")).state_dict(prefix=prefix).keys()
            missing += [key for key in keys if key not in state]
            unexpected[:] = [key for key in unexpected if key not in keys]
            if keys & state.keys():
                copy, earlier = _holding(name, stack.cpu()), len(errors)
                copy._load_from_state_dict(state, prefix, {}, False, [], [], errors)
                if len(errors) == earlier:
                    stack.copy_(copy.held(name) if copy.held_names else copy.get_parameter(name))

    def cache_weights(self, enabled: bool = True) -> None:
        """As for `GroupedLinear`. It leaves alone the weights that no call quantizes."""
        as_is = self._encodings or self._cached or self._settings.activation_format == BFLOAT16
        cache_weights(self, *() if as_is else self.stack_names, enabled=enabled)

    def forward(
        self,
        hidden: Tensor | Quantized,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        out: Tensor | None = None,
        accumulate_into: _layer.Accumulators | None = None,
        shared: SharedPair | None = None,
        shared_weights: Tensor | None = None,
        gate_up_adapter: _layer.Adapter | None = None,
        down_adapter: _layer.Adapter | None = None,
    ) -> Tensor:
        first, second = names = self.stack_names
        if self._cached:
            gate_up, down = unwrapped(*self._cached)
        else:
            gate_up, down = (self._held(n) if self._encodings else cached(self, n) for n in names)
        biases = self._tensor(first + "_bias"), self._tensor(second + "_bias")
        factors = _layer.checked_factors(gate_up_adapter, down_adapter)
        experts = _layer.Experts(gate_up, down, *biases, self._settings, factors)
        routing = Routing(topk_ids, topk_weights, self.expert_map)
        beside = checked_shared(experts, hidden, shared, shared_weights)
        return run_experts(experts, hidden, routing, out, accumulate_into, beside)

    def extra_repr(self) -> str:
        down = getattr(self, self.stack_names[1])
        count, width, inner = down.shape
        weights = down.format if self._encodings or self._cached else down.dtype
        return f"experts={count}, hidden={width}, intermediate={inner}, weights={weights}"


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
        **options: Any,
    ) -> None:
        super().__init__()
        experts = _checked_experts(gate_up, down, **options)
        self.group = group
        self._options = experts.settings
        mesh = checked_mesh(mesh, group, down.device)
        count, ranks, rank = down.shape[0], mesh.size(), mesh.get_local_rank()
        if not sharded and count % ranks:
            raise ValueError(
                f"gate_up has {count} experts, which {ranks} ranks cannot share evenly"
            )
        own = slice(None) if sharded else slice(count * rank // ranks, count * (rank + 1) // ranks)
        biases = {"gate_up_bias": experts.gate_up_bias, "down_bias": experts.down_bias}
        self.experts = Shard(own, mesh, experts.can_train(), gate_up=gate_up, down=down, **biases)
        _stored.open_plain_checkpoints()

    def cache_weights(self, enabled: bool = True, *, automatic: bool = False) -> None:
        """As for `GroupedLinear`. It leaves alone the weights that no call quantizes."""
        as_is = _layer.Settings(*self._options).activation_format == BFLOAT16
        self.experts.cache_weights(enabled and not as_is)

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
        experts = _layer.Experts(
            gate_up, down, gate_up_bias, down_bias, _layer.Settings(*self._options)
        )
        group = shard.process_group()

        def run(tokens: Tensor, weights: Tensor) -> Tensor:
            return parallel_moe(experts, tokens, topk_ids, weights, group)

        trains = torch.is_grad_enabled() and any(each.requires_grad for each in shard.parameters())
        if trains and group.size() > 1:
            return with_mean_gradient(run, hidden, topk_weights, group.size())
        return run(hidden, topk_weights)
