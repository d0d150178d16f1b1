"""The modules that take the place of a model's linear layers and experts."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ragtile
from ragtile.integrations._layers.experts import (
    UsualGate,
    activate,
    has_dense_input,
    holds_transposed,
    stack_names,
)
from ragtile.integrations._layers.gating import gating_of
from ragtile.integrations._layers.unfused import Projection, adapters_of, factors_of, unfused_moe
from ragtile.integrations._layers.weight import VisibleWeight
from ragtile.integrations._wrapping import Method
from ragtile.nn import QuantizedModule


def _is_part(key: str, weight: str) -> bool:
    return key.startswith(f"{weight}_") and key != f"{weight}_bias"


def uncounted_weights(model: torch.nn.Module) -> int:
    """How many more weights its quantized layers have than stored codes and scales."""
    count = 0
    for layer in (module for module in model.modules() if isinstance(module, QuantizedModule)):
        for name in layer.held_names:
            own = layer.named_parameters(recurse=False)
            parts = (part for key, part in own if _is_part(key, name))
            count += layer.held_shape(name).numel() - sum(part.numel() for part in parts)
    return count + sum(
        stack.shape.numel() for layer in cached_experts(model) for stack in layer.stacks
    )


def cached_experts(model: torch.nn.Module) -> list["QuantizedExperts"]:
    return [
        each for each in model.modules() if isinstance(each, QuantizedExperts) and each.is_cached
    ]


def without_cached_state(original: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    """For a method that seeks adapters in the whole state, which would copy all cached experts."""
    layers = [each for each in cached_experts(model) if "_save_to_state_dict" not in vars(each)]
    for layer in layers:
        vars(layer)["_save_to_state_dict"] = partial(QuantizedModule._save_to_state_dict, layer)
    try:
        return original(model, *args, **kwargs)
    finally:
        for layer in layers:
            del vars(layer)["_save_to_state_dict"]


def _decoded(*parts: ragtile.Quantized, dtype: torch.dtype) -> torch.nn.Parameter:
    values = torch.cat([ragtile.dequantize(part, dtype) for part in parts], -2)
    return torch.nn.Parameter(values, requires_grad=False)


class QuantizedLinear(ragtile.nn.QuantizedLinear):
    _dtype_of_model: Tensor

    def __init__(
        self, layer: Any, weight: ragtile.Quantized, activation_format: str | None
    ) -> None:
        super().__init__(weight, layer.bias, activation_format=activation_format)
        self.register_buffer("_dtype_of_model", layer.weight.new_empty(0), persistent=False)

    @property
    def weight(self) -> Any:
        """Some models, and fused losses, use a layer's weight without calling the layer."""
        weight, dtype = self.held("weight"), self._dtype_of_model.dtype
        if torch.compiler.is_compiling():  # The compiler drops the values if nothing reads them.
            return ragtile.dequantize(weight, dtype)
        return VisibleWeight(weight, dtype)

    def dequantized(self, dtype: torch.dtype) -> torch.nn.Linear:
        plain = torch.nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        plain.weight = _decoded(self.held("weight"), dtype=dtype)
        plain.register_parameter("bias", self.bias)
        return plain.train(self.training)


# What `QuantizedExperts` adds, and then what accelerate does.
_NOT_OF_PLAIN_EXPERTS = (
    *("plain_shapes", "was_transposed", "expert_map", "_encodings", "_settings", "_kind"),
    *("_first", "_first_name", "_activation_format", "forward", "_old_forward", "_hf_hook"),
)


def _gating_class(experts: Any) -> Any:
    return type(experts) if hasattr(experts, "_apply_gate") else UsualGate


def fused_options(experts: Any, stacks: Mapping[str, ragtile.Quantized | Tensor]) -> Any:
    """Those of `moe`, or None if the experts must run as separate products."""
    is_one_format = len({getattr(stack, "format", None) for stack in stacks.values()}) == 1
    has_norm = getattr(experts, "has_post_expert_norm", False)
    biases = {f"{n}_bias": experts._parameters.get(f"{n}_proj_bias") for n in ("gate_up", "down")}
    if "gate_up_proj" in stacks and is_one_format and not has_norm:
        with contextlib.suppress(ValueError):
            return gating_of(experts, _gating_class(experts)) | biases
    return None


class QuantizedExperts(ragtile.nn.Experts):
    """Takes over the settings, biases and submodules of transformers' experts.

    The stacks are `[E, N, K]`. If gate and up would share a block of FP8, they are apart. They
    are plain only on their way to an expert cache.

    Attributes:
        plain_shapes: those of the parameters that transformers' experts had, in their order.
        was_transposed: whether their stacks were `[E, K, N]`.
    """

    stack_names = "gate_up_proj", "down_proj"
    has_gate, has_bias, has_post_expert_norm = True, False, False
    _is_hf_initialized = True

    def __init__(
        self, experts: Any, stacks: Mapping[str, Any], activation_format: str | None
    ) -> None:
        kind = _gating_class(experts)
        first, down = names = stack_names(experts)
        others = {name: part for name, part in experts._parameters.items() if name not in names}
        if (options := fused_options(experts, stacks)) is None:
            QuantizedModule.__init__(self)
            for name, stack in stacks.items():
                self.hold(name, stack)
        else:
            options["activation_format"] = activation_format
            super().__init__(stacks[first], stacks[down], **options)
        vars(self).update(vars(experts), _parameters=self._parameters | others, expert_map=None)
        self.plain_shapes = {name: p.shape for name, p in experts.named_parameters(recurse=False)}
        self.was_transposed = holds_transposed(experts)
        self._first = [first] if first in stacks else ["gate_proj", "up_proj"]
        self._first_name, self._kind, self._activation_format = first, kind, activation_format

    @property
    def is_fused(self) -> bool:
        return "_settings" in vars(self)

    @property
    def is_cached(self) -> bool:
        return self._cached is not None

    @property
    def stacks(self) -> list[Any]:
        return [getattr(self, name) for name in self.held_names or self.stack_names]

    def drop_stacks(self) -> tuple[Any, Any]:
        """Returns them. The layer then has none until `keep_cached`."""
        gate_up, down = self.stacks
        for name in self.stack_names:
            for key in [key for key in self._parameters if key == name or _is_part(key, name)]:
                del self._parameters[key]
        self._encodings.clear()
        return gate_up, down

    def keep_cached(self, gate_up: ragtile.CachedStack, down: ragtile.CachedStack) -> None:
        self._cached = gate_up, down

    def _normalize(self, rows: Tensor, experts: Tensor) -> Tensor:
        normalized: Tensor = self._kind._apply_post_expert_norm(self, rows, experts)
        return normalized

    def _projection(self, name: str, parts: Sequence[str]) -> Projection:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        stacks = [self._held(part) for part in parts]
        return Projection(stacks, bias, adapters_of(self, name), self._activation_format)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        inputs = hidden_states, top_k_index, top_k_weights
        if self.is_fused:
            result = super().forward(
                *inputs,
                gate_up_adapter=factors_of(adapters_of(self, self._first_name)),
                down_adapter=factors_of(adapters_of(self, "down_proj")),
            )
            return result.to(hidden_states.dtype)
        first = self._projection(self._first_name, self._first)
        down = self._projection("down_proj", ["down_proj"])
        normalize = self._normalize if self.has_post_expert_norm else None
        return unfused_moe(*inputs, first, down, partial(activate, self), normalize)

    def _plain_class(self) -> Any:
        return self._kind

    def dequantized(self, dtype: torch.dtype) -> torch.nn.Module:
        plain: torch.nn.Module = object.__new__(self._plain_class())
        vars(plain).update({k: v for k, v in vars(self).items() if k not in _NOT_OF_PLAIN_EXPERTS})
        parameters = dict(self._parameters)
        for name, parts in ((self._first_name, self._first), ("down_proj", ["down_proj"])):
            stack = parameters[name] = _decoded(*map(self.held, parts), dtype=dtype)
            if self.was_transposed:
                stack.data = stack.mT.contiguous()
        plain._parameters = {name: parameters[name] for name in self.plain_shapes}
        return plain

    def extra_repr(self) -> str:
        stacks = zip(self.held_names or self.stack_names, self.stacks, strict=True)
        return ", ".join(f"{name}={q.format}{list(q.shape)}" for name, q in stacks)


class QuantizedDenseExperts(QuantizedExperts):
    """Llama 4 passes every token to every expert, times its routing weight. Most rows are zero."""

    num_experts: int

    def _plain_class(self) -> Any:
        from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

        return Llama4TextExperts

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows = hidden_states.view(self.num_experts, -1, hidden_states.shape[-1])
        experts = torch.arange(self.num_experts, device=rows.device)[:, None]
        ids = experts.where((rows != 0).any(-1), -1).view(-1, 1)
        return super().forward(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32))


def experts_class(experts: Any) -> type[QuantizedExperts]:
    return QuantizedDenseExperts if has_dense_input(experts) else QuantizedExperts
