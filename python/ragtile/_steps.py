"""The steps of an expert layer around its GEMMs, as operators with gradients.

`places` is `[T, k]`: the sorted row of each of a token's slots, or -1. Rows that no slot has are
never written, and never reach a result.
"""

from typing import Any

import torch
from torch import Tensor

from ragtile import _gating
from ragtile._checks import check_first_derivative
from ragtile._gating import Gating
from ragtile._library import define_filling, native

_sort = define_filling(
    "sort",
    "(Tensor ids, int experts) -> (Tensor, Tensor)",
    lambda ids, experts: (
        ids.new_empty(experts, dtype=torch.int32),
        ids.new_empty(ids.shape, dtype=torch.int32),
    ),
    lambda out, ids, _: native.sort(out[0], out[1], ids),
)
scatter = define_filling(
    "scatter",
    "(Tensor tokens, Tensor places, Tensor? weights, SymInt rows, ScalarType dtype) -> Tensor",
    lambda tokens, places, weights, rows, dtype: tokens.new_empty(
        rows, tokens.shape[1], dtype=dtype
    ),
    lambda out, tokens, places, weights, *_: native.scatter(out, None, tokens, places, weights),
)
sum_rows = define_filling(
    "combine",
    "(Tensor rows, Tensor places, Tensor? weights, ScalarType dtype) -> Tensor",
    lambda rows, places, _, dtype: rows.new_empty(places.shape[0], rows.shape[1], dtype=dtype),
    lambda out, rows, places, weights, _: native.combine(out, rows, places, weights),
)
_slot_products = define_filling(
    "slot_products",
    "(Tensor tokens, Tensor rows, Tensor places) -> Tensor",
    lambda tokens, _, places: tokens.new_empty(places.shape, dtype=torch.float32),
    lambda out, tokens, *rest: native.slot_products(out, tokens.contiguous(), *rest),
)
apply_gating = define_filling(
    "gate",
    f"(Tensor both, {_gating.SCHEMA}) -> Tensor",
    lambda both, *_: both.new_empty(both.shape[0], both.shape[1] // 2),
    lambda out, both, *gating: native.gate(out, both, None, gating),
)
_gate_gradient = define_filling(
    "gate_gradient",
    f"(Tensor both, Tensor dy, {_gating.SCHEMA}) -> Tensor",
    lambda both, *_: both.new_empty(both.shape),
    lambda out, both, dy, *gating: native.gate(out, both, dy, gating),
)


def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each expert's end row, and the places."""
    ends, places = _sort(ids, experts)
    return ends, places


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        rows: Tensor = scatter(tokens, places, None, places.numel(), tokens.dtype)
        return rows

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        check_first_derivative()
        return sum_rows(dy, *ctx.saved_tensors, None, dy.dtype), None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, gating: Gating) -> Tensor:
        ctx.save_for_backward(both)
        ctx.gating = gating
        gated: Tensor = apply_gating(both, *gating)
        return gated

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        check_first_derivative()
        return _gate_gradient(*ctx.saved_tensors, dy, *ctx.gating), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, places: Tensor, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(rows, weights, places)
        tokens: Tensor = sum_rows(rows, places, weights, dtype)
        return tokens

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        rows, weights, places = ctx.saved_tensors
        drows = dweights = None
        if ctx.needs_input_grad[0]:
            drows = scatter(dy, places, weights, rows.shape[0], rows.dtype)
        if ctx.needs_input_grad[1]:
            dweights = _slot_products(dy, rows, places).to(weights.dtype)
        return drows, dweights, None, None
