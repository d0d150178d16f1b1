"""The checks of a `Norm`, for the functions that take one."""

from numbers import Real

import torch
from torch import Tensor

from ragtile._ops.dense import Norm
from ragtile._tensor.checks import FLOATS, check_input


def as_matrix(x: Tensor) -> Tensor:
    rank = x.dim()
    return x if rank == 2 else x.flatten(0, -2) if rank > 2 else x[None]


def checked_norm(x: Tensor, norm: Norm) -> Norm:
    """Returns it for the rows as a matrix. C++ checks the rest."""
    check_input("x", x, (torch.bfloat16,))
    if not isinstance(norm, Norm):
        raise TypeError(f"norm is of type {type(norm).__name__}; it must be a ragtile.Norm")
    weight, eps, residual = norm
    check_input("norm.weight", weight, FLOATS)
    if not isinstance(eps, Real):
        raise TypeError(f"norm.eps is {eps!r}; it must be a number")
    if residual is None:
        return Norm(weight, float(eps))
    check_input("norm.residual", residual, (torch.bfloat16,))
    if residual.shape != x.shape:
        raise ValueError(
            f"norm.residual has shape {list(residual.shape)}; it must be {list(x.shape)}, as x"
        )
    return Norm(weight, float(eps), as_matrix(residual))


def sum_of(x: Tensor, norm: Norm, written: Tensor) -> Tensor:
    return x if norm.residual is None else written.view(x.shape)
