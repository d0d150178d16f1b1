from typing import NamedTuple

import torch
from torch import Tensor

from ragtile._checks import (
    FLOATS,
    check_device,
    check_like,
    check_no_gradient,
    check_no_tangent,
    check_sizes,
    check_tensor,
    checked_max_sms,
    has_tangent,
)
from ragtile._linear import linear, result_dtype
from ragtile._moe.autograd import Combine, Gate, Scatter
from ragtile._moe.gating import Gating, checked_gating
from ragtile._ops.moe import quantized_moe
from ragtile._ops.operand import weight_fields
from ragtile._ops.rows import sort
from ragtile._ops.training import SQUARES, quantize_both_ways
from ragtile._quantized import Quantized
from ragtile._weight_cache import WeightCache, guarded, uncached

Weights = Quantized | Tensor | WeightCache


class Experts(NamedTuple):
    gate_up: Weights
    down: Weights
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gating: Gating
    max_sms: int

    def count_here(self) -> int:
        down = self.down.weight if isinstance(self.down, WeightCache) else self.down
        return down.shape[0]

    def named_tensors(self) -> dict[str, Tensor | None]:
        """All that could ask for a gradient."""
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


def check_experts(experts: Experts) -> tuple[int, torch.device]:
    """Returns their H and their device."""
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
    for name, bias, sizes in (
        ("gate_up_bias", experts.gate_up_bias, {"E": count, "2I": rows}),
        ("down_bias", experts.down_bias, {"E": count, "H": width}),
    ):
        if bias is not None:
            check_like(name, bias, FLOATS, sizes, gate_up.device)
    return width, gate_up.device


def checked_call(
    experts: Experts, hidden: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tensors as matrices, with routing weights of a type that C++ takes."""
    width, device = check_experts(experts)
    check_tensor("hidden", hidden, FLOATS)
    sizes = hidden.shape[:-1] or [None]
    leading = {f"T{axis or ''}": size for axis, size in enumerate(sizes)}
    check_like("hidden", hidden, FLOATS, {**leading, "H": width}, device)
    check_like("topk_ids", ids, (torch.int32, torch.int64), {**leading, "k": None}, device)
    if isinstance(weights, Tensor) and weights.is_floating_point() and weights.dtype not in FLOATS:
        weights = weights.float()
    check_like("topk_weights", weights, FLOATS, {**leading, "k": ids.shape[-1]}, device)
    if isinstance(experts.gate_up, Quantized):  # then there is no backward pass
        tensors = {"hidden": hidden, "topk_weights": weights, **experts.named_tensors()}
        for name, tensor in tensors.items():
            check_no_gradient(name, tensor)
            check_no_tangent(name, tensor)
    return hidden.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)


def _differentiable(
    experts: Experts, hidden: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    gate_up, down, gate_up_bias, down_bias, gating, max_sms = experts
    assert not isinstance(gate_up, Quantized)
    assert not isinstance(down, Quantized)
    ends, places = sort(ids, experts.count_here())
    rows = Scatter.apply(hidden, places)
    rows = linear(rows, gate_up, ends, gate_up_bias, torch.bfloat16, max_sms=max_sms)
    rows = Gate.apply(rows, gating)
    rows = linear(rows, down, ends, down_bias, torch.bfloat16, max_sms=max_sms)
    tokens: Tensor = Combine.apply(rows, weights, places, dtype)
    return tokens


def run_experts(
    experts: Experts, hidden: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    """`moe` on checked matrices. Both ways give the same bits."""
    tensors = [t for t in (hidden, weights, *experts.named_tensors().values()) if t is not None]
    if any(has_tangent(t) or (torch.is_grad_enabled() and t.requires_grad) for t in tensors):
        return _differentiable(experts, hidden, ids, weights, dtype)
    fields: list[object] = []
    for matrices in (experts.gate_up, experts.down):
        if isinstance(matrices, WeightCache):
            data, scales = matrices._copies[:2]
            matrices = Quantized(data, guarded(matrices, scales), SQUARES)
        elif isinstance(matrices, Tensor):
            matrices = Quantized(*quantize_both_ways(matrices, None, SQUARES, None)[:2], SQUARES)
        fields += weight_fields(matrices)
    options = (experts.gate_up_bias, experts.down_bias, experts.max_sms)
    tokens: Tensor = quantized_moe(dtype, hidden, ids, weights, *options, *fields, *experts.gating)
    return tokens


def moe(
    hidden: Tensor,
    gate_up: Weights,
    down: Weights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    clamp: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """Sends each token through its experts, and sums the results by their weights.

    An expert computes `down(activation(gate) * (up + up_offset))`. With plain or cached weights
    the layer is differentiable.

    Args:
        hidden: `[..., H]`. The result has its shape, and its dtype or autocast's.
        gate_up: `[E, 2I, H]`, gate rows first.
        down: `[E, H, I]`. Both are `Quantized`, or each is plain or a `WeightCache`.
        topk_ids: int32 or int64 `[..., k]`. An id outside `[0, E)` adds nothing.
        topk_weights: `[..., k]`, of any float type.
        gate_up_bias: `[E, 2I]`.
        down_bias: `[E, H]`.
        activation: `silu`, `gelu`, `gelu_tanh` or `quick_gelu`.
        clamp: first limit gate to at most this, and up to within plus or minus this.
        up_offset: added to up after the clamp.
        interleaved: gate and up rows alternate.
        max_sms: on a GPU, each GEMM uses at most this many multiprocessors.
    """
    gating = checked_gating(activation, clamp, up_offset, interleaved)
    experts = Experts(gate_up, down, gate_up_bias, down_bias, gating, checked_max_sms(max_sms))
    tokens, ids, weights = checked_call(experts, hidden, topk_ids, topk_weights)
    return run_experts(experts, tokens, ids, weights, result_dtype(hidden)).view(hidden.shape)
