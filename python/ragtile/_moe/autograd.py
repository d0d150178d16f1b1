"""The row operations of an expert layer, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from ragtile._checks import check_first_derivative
from ragtile._moe.gating import Gating
from ragtile._ops.rows import apply_gating, gate_gradient, scatter, slot_products, sum_rows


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
        return gate_gradient(*ctx.saved_tensors, dy, *ctx.gating), None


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
            dweights = slot_products(dy, rows, places).to(weights.dtype)
        return drows, dweights, None, None
