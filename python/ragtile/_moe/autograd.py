"""The row operations of an expert layer, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from ragtile._checks import check_first_derivative
from ragtile._moe.gating import Gating
from ragtile._ops.rows import apply_gating, combine, gate_gradient, scatter, slot_products


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, slot_rows: Tensor) -> Tensor:
        ctx.save_for_backward(slot_rows)
        rows: Tensor = scatter(tokens, slot_rows, None, slot_rows.numel(), tokens.dtype)
        return rows

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        check_first_derivative()
        return combine(dy, *ctx.saved_tensors, None, dy.dtype), None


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
        return gate_gradient(*ctx.saved_tensors, dy, *ctx.gating), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, slot_rows: Tensor, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(rows, weights, slot_rows)
        tokens: Tensor = combine(rows, slot_rows, weights, dtype)
        return tokens

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        rows, weights, slot_rows = ctx.saved_tensors
        drows = dweights = None
        if ctx.needs_input_grad[0]:
            drows = scatter(dy, slot_rows, weights, rows.shape[0], rows.dtype)
        if ctx.needs_input_grad[1]:
            dweights = slot_products(dy, rows, slot_rows).to(weights.dtype)
        return drows, dweights, None, None
