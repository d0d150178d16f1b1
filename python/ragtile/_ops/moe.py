"""The whole expert layer on quantized weights, as operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.operand import (
    Operand,
    as_aligned_matrix,
    encoding_of,
    for_native,
    schema,
    with_aligned_data,
)
from ragtile._ops.registry import define
from ragtile._tensor.formats import FP8_1X128

# What the operators take for each `activation_format`.
ACTIVATION_FORMATS = {None: 0, FP8_1X128: encoding_of(FP8_1X128)}

OPTIONS = (
    "Tensor? gate_up_bias, Tensor? down_bias, int activation, float clamp, float up_offset,"
    " bool interleaved, bool gated, int max_sms, int activation_format"
)
_EXPERTS = f"{schema('hidden')}, {schema('gate_up')}, {schema('down')}, {OPTIONS}"
_ROUTING = "Tensor ids, Tensor weights, Tensor? expert_map"

# The tensor to write to, or the type of a new one.
Result = Tensor | torch.dtype


def _empty(dtype: torch.dtype, hidden: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(hidden, dtype=dtype, memory_format=torch.contiguous_format)


def _readable(hidden: Operand) -> Operand:
    """C++ reads plain rows at any alignment, as long as they are evenly spaced."""
    data, scales, *_ = hidden
    if scales is None and (data.dim() == 2 or data.is_contiguous()):
        return hidden
    return as_aligned_matrix(hidden)


class Layer:
    """One form of the layer. The forms differ only in their last arguments, the routing."""

    def __init__(self, name: str, routing: str, compute: Callable[..., Tensor]) -> None:
        self._compute = compute
        arguments = f"{_EXPERTS}, {routing}"
        self._returning = define(
            name, f"(ScalarType dtype, {arguments}) -> Tensor", self.run, _empty
        )
        self._writing = define(
            f"{name}_into", f"(Tensor(a!) out, {arguments}) -> ()", self._run_into, lambda *_: None
        )

    def __call__(self, result: Result, *arguments: Any) -> Tensor:
        if isinstance(result, Tensor):
            self._writing(result, *arguments)
            return result
        out: Tensor = self._returning(result, *arguments)
        return out

    def without_dispatcher(
        self, result: Result, hidden: Operand, gate_up: Operand, down: Operand, *rest: Any
    ) -> Tensor:
        """For arguments that pass `can_skip_dispatcher`. The options are one tuple."""

        def allocate(size: int) -> tuple[Tensor, Tensor]:
            """C++ asks for the result and the workspace once it has checked the sizes."""
            out = _empty(result, hidden[0]) if isinstance(result, torch.dtype) else result
            return out, out.new_empty(size, dtype=torch.uint8)

        gate_up, down = for_native(gate_up), for_native(down)
        try:
            out = self._compute(allocate, hidden, gate_up, down, *rest)
        except _native.LayoutError:
            aligned = _readable(hidden), with_aligned_data(gate_up), with_aligned_data(down)
            out = self._compute(allocate, *aligned, *rest)
        if out is result:
            torch.autograd.graph.increment_version(out)
        return out

    def run(self, result: Result, *flat: Any) -> Tensor:
        return self.without_dispatcher(
            result, flat[:4], flat[4:8], flat[8:12], flat[12:21], *flat[21:]
        )

    def _run_into(self, out: Tensor, *flat: Any) -> None:
        self.run(out, *flat)


ROUTED = Layer("moe", _ROUTING, _native.moe)
MASKED = Layer("masked_moe", "Tensor counts, bool zero_tail", _native.masked_moe)


def empty_routing(like: Tensor, experts: int, slots: int) -> Tensor:
    return like.new_empty(experts + 2 * slots, dtype=torch.int32)


def empty_preactivations(gate_up: Tensor, slots: int) -> Tensor:
    return gate_up.new_empty(slots, gate_up.shape[1], dtype=torch.bfloat16)


def _empty_saved(*flat: Any) -> tuple[Tensor, Tensor]:
    gate_up, slots = flat[4], flat[21].numel()
    return empty_routing(gate_up, gate_up.shape[0], slots), empty_preactivations(gate_up, slots)


def _run_saving(dtype: torch.dtype, *flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    saved = _empty_saved(*flat)
    return ROUTED.run(dtype, *flat, saved), *saved


# Returns the result, and the routing and the preactivations for a backward pass.
moe_forward = define(
    "moe_forward",
    f"(ScalarType dtype, {_EXPERTS}, {_ROUTING}) -> (Tensor, Tensor, Tensor)",
    _run_saving,
    lambda dtype, *flat: (_empty(dtype, *flat), *_empty_saved(*flat)),
)
