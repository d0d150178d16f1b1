"""An expert layer's weights and options, and the checks of a call."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._checks import (
    FLOATS,
    are_concrete,
    check_device,
    check_like,
    check_no_gradient,
    check_no_tangent,
    check_sizes,
    check_takes_activations,
    check_tensor,
)
from ragtile._moe.gating import Gating
from ragtile._quantized import Quantized
from ragtile._weight_cache import WeightCache, uncached

Weights = Quantized | Tensor | WeightCache


class Experts(NamedTuple):
    gate_up: Weights
    down: Weights
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gating: Gating
    max_sms: int
    activation_format: str | None = None  # Modules that release 0.1 pickled have none.

    def local_count(self) -> int:
        down = self.down.weight if isinstance(self.down, WeightCache) else self.down
        return down.shape[0]

    def named_tensors(self) -> dict[str, Tensor | None]:
        """Every tensor that could require a gradient."""
        found = {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        for name, weights in (("gate_up", self.gate_up), ("down", self.down)):
            if isinstance(weights, Quantized):
                found[f"{name}.data"], found[f"{name}.scales"] = weights.data, weights.scales
                found[f"{name}.global_scale"] = weights.global_scale
            else:
                found[name] = uncached(weights)
        return found


def _check_weights(name: str, weights: Weights, sizes: dict[str, int | None]) -> Tensor | Quantized:
    if isinstance(weights, Quantized):
        check_sizes(name, weights.shape, sizes)
        return weights
    check_like(name, uncached(weights), FLOATS, sizes)
    return uncached(weights)


def check_experts(experts: Experts) -> tuple[int, int, torch.device]:
    """Returns their H, their I and their device."""
    if isinstance(experts.gate_up, Quantized) != isinstance(experts.down, Quantized):
        raise TypeError("only one of gate_up and down is a Quantized; both must be, or neither")
    gate_up = _check_weights("gate_up", experts.gate_up, {"E": None, "2I": None, "H": None})
    count, rows, width = gate_up.shape
    if rows % 2 or count * rows * width == 0:
        raise ValueError(
            f"gate_up has shape {list(gate_up.shape)}; it must be [E, 2I, H], and not empty"
        )
    down = _check_weights("down", experts.down, {"E": count, "H": width, "I": rows // 2})
    check_device("down", down.device, gate_up.device)
    for name, weights in (("gate_up", gate_up), ("down", down)):
        if isinstance(weights, Quantized):
            check_takes_activations(name, weights.format, experts.activation_format)
    for name, bias, sizes in (
        ("gate_up_bias", experts.gate_up_bias, {"E": count, "2I": rows}),
        ("down_bias", experts.down_bias, {"E": count, "H": width}),
    ):
        if bias is not None:
            check_like(name, bias, FLOATS, sizes, gate_up.device)
    return width, rows // 2, gate_up.device


def checked_call(
    experts: Experts, hidden: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tensors as matrices, with routing weights of a type that C++ takes."""
    width, inner, device = check_experts(experts)
    check_tensor("hidden", hidden, FLOATS)
    sizes = hidden.shape[:-1] or [None]
    leading = {f"T{axis or ''}": size for axis, size in enumerate(sizes)}
    check_like("hidden", hidden, FLOATS, {**leading, "H": width}, device)
    check_like("topk_ids", ids, (torch.int32, torch.int64), {**leading, "k": None}, device)
    layer = math.prod(hidden.shape[:-1]), ids.shape[-1], experts.local_count(), width, inner
    if are_concrete(*layer):
        _native.check_limits("hidden", hidden.shape)
        _native.check_moe_sizes(*layer)
    if isinstance(weights, Tensor) and weights.is_floating_point() and weights.dtype not in FLOATS:
        weights = weights.float()
    check_like("topk_weights", weights, FLOATS, {**leading, "k": ids.shape[-1]}, device)
    if isinstance(experts.gate_up, Quantized):  # Quantized weights have no backward pass.
        tensors = {"hidden": hidden, "topk_weights": weights, **experts.named_tensors()}
        for name, tensor in tensors.items():
            check_no_gradient(name, tensor)
            check_no_tangent(name, tensor)
    return hidden.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)
