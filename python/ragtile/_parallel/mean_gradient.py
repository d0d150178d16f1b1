"""Gives experts the mean of the ranks' gradients, which is what data parallelism gives the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy * ctx.factor, None


def with_mean_gradient(
    layer: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, weights: Tensor, ranks: int
) -> Tensor:
    """Scaling the tokens' gradients down and up again costs far less than scaling the experts'."""
    inputs = (
        _ScaledGradient.apply(x, ranks) if isinstance(x, Tensor) else x for x in (hidden, weights)
    )
    result: Tensor = _ScaledGradient.apply(layer(*inputs), 1 / ranks)
    return result
