"""An expert layer's weights and options, and the checks of a call."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._functional.gating import Gating
from ragtile._functional.grouped_linear import check_accumulator, check_frozen, result_dtype
from ragtile._functional.weights import Weights, operands_of, uncached
from ragtile._ops.moe import ACTIVATION_FORMATS
from ragtile._ops.registry import can_skip_dispatcher
from ragtile._ops.training import check_apart
from ragtile._tensor.checks import (
    FLOATS,
    are_concrete,
    check_activation_format,
    check_device,
    check_format,
    check_like,
    check_no_gradient,
    check_no_tangent,
    check_sizes,
    check_takes_activations,
    check_tensor,
    checked_max_sms,
    has_tangent,
)
from ragtile._tensor.formats import FP8_1X128, ROW_FORMATS
from ragtile._tensor.quantized import Quantized

# Where to add the gradient of each of the two weights.
Accumulators = tuple[Tensor | None, Tensor | None]


def _stack(weights: Weights) -> Tensor | Quantized:
    return weights if isinstance(weights, Quantized) else uncached(weights)


class Experts(NamedTuple):
    gate_up: Weights
    down: Weights
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gating: Gating
    max_sms: int
    activation_format: str | None = None  # Modules that release 0.1 pickled have none.

    def down_shape(self) -> torch.Size:
        return _stack(self.down).shape

    def local_count(self) -> int:
        return self.down_shape()[0]

    def options(self) -> tuple[Any, ...]:
        """As the layer's operators take them."""
        activations = ACTIVATION_FORMATS[self.activation_format]
        return self.gate_up_bias, self.down_bias, *self.gating, self.max_sms, activations

    def arguments(self) -> tuple[Any, ...]:
        """The quantized weights and the options, as the layer's operators take them."""
        gate_up, down = operands_of(self.gate_up), operands_of(self.down)
        return *gate_up.straight, *down.straight, *self.options()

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


def experts_of(
    gate_up: Weights,
    down: Weights,
    biases: tuple[Tensor | None, Tensor | None],
    gating: Gating,
    max_sms: int | None,
    activation_format: str | None,
) -> Experts:
    """Checks the options that are not tensors."""
    check_activation_format(activation_format)
    return Experts(gate_up, down, *biases, gating, checked_max_sms(max_sms), activation_format)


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
    halves, axis = (2, "2I") if experts.gating.gated else (1, "I")
    gate_up = _check_weights("gate_up", experts.gate_up, {"E": None, axis: None, "H": None})
    count, rows, width = gate_up.shape
    if rows % halves or count * rows * width == 0:
        raise ValueError(
            f"gate_up has shape {list(gate_up.shape)}; it must be [E, {axis}, H], and not empty"
        )
    down = _check_weights("down", experts.down, {"E": count, "H": width, "I": rows // halves})
    check_device("down", down.device, gate_up.device)
    for name, weights in (("gate_up", gate_up), ("down", down)):
        if isinstance(weights, Quantized):
            check_takes_activations(name, weights.format, experts.activation_format)
    for name, bias, sizes in (
        ("gate_up_bias", experts.gate_up_bias, {"E": count, axis: rows}),
        ("down_bias", experts.down_bias, {"E": count, "H": width}),
    ):
        if bias is not None:
            check_like(name, bias, FLOATS, sizes, gate_up.device)
    return width, rows // halves, gate_up.device


def checked_rows(name: str, rows: Tensor | Quantized, experts: Experts) -> Tensor:
    """Checks the type of a layer's input, and returns a tensor of its shape."""
    if not isinstance(rows, Quantized):
        check_tensor(name, rows, FLOATS)
        return rows
    check_format(name, rows.format, (FP8_1X128,))
    weights = experts.gate_up
    if isinstance(weights, Quantized) and FP8_1X128 not in (
        experts.activation_format,
        ROW_FORMATS[weights.format][0],
    ):
        able = FP8_1X128 in ROW_FORMATS[weights.format]
        raise ValueError(
            f"{name} has format {FP8_1X128}, but gate_up in {weights.format} takes plain rows"
            + (f" unless activation_format is {FP8_1X128!r}" if able else "")
        )
    return rows.data


def dtype_for(rows: Tensor | Quantized) -> torch.dtype:
    return torch.bfloat16 if isinstance(rows, Quantized) else result_dtype(rows)


def check_out(out: Tensor, rows: Tensor | Quantized) -> None:
    check_tensor("out", out, FLOATS)
    check_device("out", out.device, rows.device)
    if out.shape != rows.shape:
        raise ValueError(f"out has shape {list(out.shape)}; it must be {list(rows.shape)}")
    if out.dim() > 2 and not out.is_contiguous():
        raise ValueError("out has more than two dimensions, so it must be contiguous")


def check_no_gradients(experts: Experts, **others: Tensor | Quantized | None) -> None:
    for name, value in (others | experts.named_tensors()).items():
        for tensor in (value.data, value.scales) if isinstance(value, Quantized) else (value,):
            check_no_gradient(name, tensor)
            check_no_tangent(name, tensor)


def wants_gradients(experts: Experts, hidden: Tensor, weights: Tensor) -> bool:
    tensors = [t for t in (hidden, weights, *experts.named_tensors().values()) if t is not None]
    return any(has_tangent(t) or (torch.is_grad_enabled() and t.requires_grad) for t in tensors)


def checked_accumulators(accumulators: object, experts: Experts, **inputs: Tensor) -> Accumulators:
    if not (isinstance(accumulators, (tuple, list)) and len(accumulators) == 2):
        raise TypeError(
            f"accumulate_into is of type {type(accumulators).__name__}; it must be a pair, "
            "with a tensor or None for each of gate_up and down"
        )
    others = {n: t.detach() for n, t in (inputs | experts.named_tensors()).items() if t is not None}
    for index, accumulator in enumerate(accumulators):
        if accumulator is None:
            continue
        name = f"accumulate_into[{index}]"
        check_accumulator(name, accumulator, _stack((experts.gate_up, experts.down)[index]))
        # Only real tensors have addresses. Elsewhere the backward pass checks what it reads.
        if can_skip_dispatcher((accumulator.detach(), *others.values())):
            check_apart(name, accumulator, others)
        others[name] = accumulator.detach()
    return accumulators[0], accumulators[1]


def checked_call(
    experts: Experts,
    hidden: Tensor | Quantized,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tensors as matrices, with routing weights of a type that C++ takes.

    Of a quantized `hidden`, it returns the codes.
    """
    width, inner, device = check_experts(experts)
    rows = checked_rows("hidden", hidden, experts)
    sizes = rows.shape[:-1] or [None]
    leading = {f"T{axis or ''}": size for axis, size in enumerate(sizes)}
    check_like("hidden", rows, (rows.dtype,), {**leading, "H": width}, device)
    check_like("topk_ids", ids, (torch.int32, torch.int64), {**leading, "k": None}, device)
    layer = math.prod(rows.shape[:-1]), ids.shape[-1], experts.local_count(), width, inner
    if are_concrete(*layer):
        _native.check_limits("hidden", rows.shape)
        _native.check_moe_sizes(*layer)
    if isinstance(weights, Tensor) and weights.is_floating_point() and weights.dtype not in FLOATS:
        weights = weights.float()
    check_like("topk_weights", weights, FLOATS, {**leading, "k": ids.shape[-1]}, device)
    if expert_map is not None:
        check_like("expert_map", expert_map, (torch.int32,), {"global experts": None}, device)
    if out is not None:
        check_out(out, hidden)
    if out is not None or isinstance(hidden, Quantized):
        check_no_gradients(experts, hidden=hidden, topk_weights=weights, out=out)
    for name, stack in (("gate_up", experts.gate_up), ("down", experts.down)):
        if isinstance(stack, Quantized):
            check_frozen(name, stack)
    return rows.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)
