"""An expert layer's weights and options, and the checks of a call.

Python checks what only it can see: the kinds of objects, gradients and leading dimensions. C++
checks the layer, here from shapes alone, so that a call is refused before any of its work.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._functional.gating import Gating, checked_gating
from ragtile._functional.grouped_linear import check_accumulator, result_dtype
from ragtile._functional.norm import as_matrix
from ragtile._functional.weights import Weights, operands_of, uncached
from ragtile._ops.moe import NO_FACTORS, ExpertOperands, Factors, LayerOptions, Routing
from ragtile._ops.operand import ROWS_AS, from_frozen, from_plain
from ragtile._ops.registry import can_skip_dispatcher
from ragtile._ops.training import check_apart
from ragtile._tensor.checks import (
    FLOATS,
    are_concrete,
    check_activation_format,
    check_device,
    check_format,
    check_inference,
    check_no_gradient,
    check_no_tangent,
    check_sizes,
    check_tensor,
    checked_max_sms,
    has_tangent,
)
from ragtile._tensor.formats import BFLOAT16, FP8_1X128, FP8_128X128
from ragtile._tensor.quantized import Quantized

IDS = (torch.int32, torch.int64)
# Where to add the gradient of each of the two weights.
Accumulators = tuple[Tensor | None, Tensor | None]
Adapter = tuple[Tensor, Tensor]  # its factors a and b
_FACTOR_NAMES = [f"{stack}_adapter's {factor}" for stack in ("gate_up", "down") for factor in "ab"]
_Described = tuple[torch.Size, str]  # a shape and a format


class Settings(NamedTuple):
    """The options of a layer that are not tensors."""

    gating: Gating
    max_sms: int
    activation_format: str | None = None  # Modules that release 0.1 pickled have none.


def _settings(
    activation: str,
    clamp: float | None,
    up_offset: float,
    interleaved: bool,
    max_sms: int | None,
    activation_format: str | None,
    gated: bool,
) -> Settings:
    gating = checked_gating(activation, clamp, up_offset, interleaved, gated)
    check_activation_format(activation_format)
    return Settings(gating, checked_max_sms(max_sms), activation_format)


_remembered_settings = functools.lru_cache(typed=True)(_settings)


def checked_settings(*options: Any) -> Settings:
    """Checking the same options again would add a tenth to the host time of a call."""
    if not torch.compiler.is_compiling():
        try:
            return _remembered_settings(*options)
        except TypeError:
            pass  # An option may have no hash, and the checks say what is wrong with it.
    return _settings(*options)


def _pair(name: str, adapter: Adapter | None) -> Adapter | tuple[None, None]:
    if adapter is None:
        return None, None
    if not (isinstance(adapter, tuple | list) and len(adapter) == 2):
        raise TypeError(f"{name} is of type {type(adapter).__name__}; it must be a pair (a, b)")
    for factor, tensor in zip("ab", adapter, strict=True):
        check_tensor(f"{name}'s {factor}", tensor, FLOATS)
    return adapter


def checked_factors(gate_up: Adapter | None, down: Adapter | None) -> Factors:
    """C++ checks their shapes."""
    if gate_up is None and down is None:
        return NO_FACTORS
    return Factors(*_pair("gate_up_adapter", gate_up), *_pair("down_adapter", down))


def _stack(weights: Weights) -> Tensor | Quantized:
    return weights if isinstance(weights, Quantized) else uncached(weights)


class Experts(NamedTuple):
    gate_up: Weights
    down: Weights
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    settings: Settings
    factors: Factors = NO_FACTORS

    def stacks(self) -> dict[str, Tensor | Quantized]:
        return {"gate_up": _stack(self.gate_up), "down": _stack(self.down)}

    def down_shape(self) -> torch.Size:
        return _stack(self.down).shape

    def is_bfloat16(self) -> bool:
        """Whether plain weights are multiplied as they are, and not in FP8."""
        return self.settings.activation_format == BFLOAT16 and not isinstance(self.down, Quantized)

    def can_train(self) -> bool:
        return not (isinstance(self.down, Quantized) or self.is_bfloat16())

    def options(self) -> LayerOptions:
        gating, max_sms, rows_as = self.settings
        return LayerOptions(
            self.gate_up_bias, self.down_bias, *gating, max_sms, ROWS_AS[rows_as], self.factors
        )

    def operands(self) -> ExpertOperands:
        if self.is_bfloat16():
            plain = self.plain_tensors()
            first, second = (from_plain(plain[name].detach()) for name in ("gate_up", "down"))
            return ExpertOperands(first, second, self.options())
        gate_up, down = operands_of(self.gate_up), operands_of(self.down)
        return ExpertOperands(gate_up.straight, down.straight, self.options())

    def plain_tensors(self) -> dict[str, Tensor]:
        """Those that can get a gradient."""
        named = self.stacks() | {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        named |= dict(zip(_FACTOR_NAMES, self.factors, strict=True))
        return {k: v for k, v in named.items() if not (v is None or isinstance(v, Quantized))}


def _check_kinds(experts: Experts, **others: Tensor | Quantized | None) -> bool:
    """Returns whether C++ can check the sizes now. While tracing, it does so as the layer runs."""
    if isinstance(experts.gate_up, Quantized) != isinstance(experts.down, Quantized):
        raise TypeError("only one of gate_up and down is a Quantized; both must be, or neither")
    named = experts.stacks() | experts.plain_tensors()
    for name, value in named.items():
        if isinstance(value, Quantized):
            from_frozen(name, value)
        else:
            check_tensor(name, value, FLOATS)
    if experts.is_bfloat16():
        for name, stack in experts.stacks().items():
            check_tensor(f"with activation_format={BFLOAT16!r}, {name}", stack, (torch.bfloat16,))
    named |= {name: value for name, value in others.items() if value is not None}
    for name, value in named.items():
        check_device(name, value.device, named["gate_up"].device)
    return are_concrete(*[size for value in named.values() for size in value.shape])


def _description(experts: Experts) -> tuple[_Described, _Described, LayerOptions]:
    plain_as = BFLOAT16 if experts.is_bfloat16() else FP8_128X128
    gate_up, down = (
        (stack.shape, stack.format if isinstance(stack, Quantized) else plain_as)
        for stack in experts.stacks().values()
    )
    return gate_up, down, experts.options()


def check_experts(experts: Experts) -> None:
    if _check_kinds(experts):
        _native.check_experts(*_description(experts))


def _checked_rows(name: str, rows: Tensor | Quantized, out: Tensor | None) -> Tensor:
    """Returns a tensor with the shape and dtype of the rows' codes or values."""
    if isinstance(rows, Quantized):
        check_format(name, rows.format, (FP8_1X128,))
        from_frozen(name, rows)
    else:
        check_tensor(name, rows, FLOATS)
    if out is not None:
        check_tensor("out", out, FLOATS)
        if out.shape != rows.shape:
            raise ValueError(f"out has shape {list(out.shape)}; it must be {list(rows.shape)}")
        if out.dim() > 2 and not out.is_contiguous():
            raise ValueError("out has more than two dimensions, so it must be contiguous")
    return rows.data if isinstance(rows, Quantized) else rows


def dtype_for(rows: Tensor | Quantized) -> torch.dtype:
    return torch.bfloat16 if isinstance(rows, Quantized) else result_dtype(rows)


def _check_no_gradients(experts: Experts, **others: Tensor | None) -> None:
    tensors = others | experts.plain_tensors()
    if experts.is_bfloat16():
        check_inference(**tensors)
    else:
        for name, tensor in tensors.items():
            check_no_gradient(name, tensor)
            check_no_tangent(name, tensor)


def wants_gradients(*tensors: Tensor) -> bool:
    return any(has_tangent(t) or (torch.is_grad_enabled() and t.requires_grad) for t in tensors)


def checked_accumulators(accumulators: object, experts: Experts, **inputs: Tensor) -> Accumulators:
    if not (isinstance(accumulators, (tuple, list)) and len(accumulators) == 2):
        raise TypeError(
            f"accumulate_into is of type {type(accumulators).__name__}; it must be a pair, "
            "with a tensor or None for each of gate_up and down"
        )
    others = {name: t.detach() for name, t in (inputs | experts.plain_tensors()).items()}
    for index, stack in enumerate(experts.stacks().values()):
        name, accumulator = f"accumulate_into[{index}]", accumulators[index]
        if accumulator is None:
            continue
        check_accumulator(name, accumulator, stack)
        # Only real tensors have addresses. Elsewhere the backward pass checks what it reads.
        if can_skip_dispatcher((accumulator.detach(), *others.values())):
            check_apart(name, accumulator, others)
        others[name] = accumulator.detach()
    return accumulators[0], accumulators[1]


def checked_call(
    experts: Experts, hidden: Tensor | Quantized, routing: Routing, out: Tensor | None = None
) -> tuple[Tensor, Routing]:
    """Returns the tensors as matrices. Of a quantized `hidden`, it returns the codes."""
    rows, (ids, weights, expert_map) = _checked_rows("hidden", hidden, out), routing
    if isinstance(weights, Tensor) and weights.is_floating_point() and weights.dtype not in FLOATS:
        weights = weights.float()
    check_tensor("topk_ids", ids, IDS)
    check_tensor("topk_weights", weights, FLOATS)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (torch.int32,))
    slots = {"topk_ids": ids, "topk_weights": weights}
    can_check = _check_kinds(experts, hidden=rows, **slots, expert_map=expert_map, out=out)
    if rows.dim() > 2 or rows.dim() == ids.dim() == 1:
        leading = {f"T{axis or ''}": size for axis, size in enumerate(rows.shape[:-1])}
        for name, tensor in slots.items():
            check_sizes(name, tensor.shape, {**leading, "k": None})
        if can_check:  # Flattening may copy.
            _native.check_limits("hidden", rows.shape)
        rows, ids, weights = map(as_matrix, (rows, ids, weights))
    routing = Routing(ids, weights, expert_map)
    if can_check:
        _native.check_moe(rows, *_description(experts), *routing)
    if out is not None or isinstance(hidden, Quantized) or experts.is_bfloat16():
        _check_no_gradients(experts, hidden=rows, topk_weights=weights, out=out)
    return rows, routing


def check_masked_call(
    experts: Experts, rows: Tensor | Quantized, counts: Tensor, out: Tensor | None
) -> None:
    values = _checked_rows("rows", rows, out)
    check_tensor("counts", counts, (torch.int32,))
    if _check_kinds(experts, rows=values, counts=counts, out=out):
        _native.check_masked_moe(values, *_description(experts), counts)
    _check_no_gradients(experts, rows=values, out=out)
