"""Gives a parameter that asks for an FP32 gradient an unrounded one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The nodes between a parameter and what only rearranges it. The last is DTensor's `to_local`.
_REARRANGEMENTS = (
    "Alias",
    "Permute",
    "Select",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
    "View",
    "_ToTorchTensor",
)


def _wants_float32(leaf: Tensor) -> bool:
    return (
        getattr(leaf, "grad_dtype", None) in (torch.float32, torch.float64)
        and leaf.dtype != torch.float32
    )


class _Unrounded(torch.autograd.Function):
    """An FP32 stand-in for a view of `leaf`, to whose type autograd would round the gradient."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, view: Tensor, nodes: list[Any]) -> Tensor:
        ctx.nodes = nodes
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=torch.float32, device=view.device).expand(view.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        for node in ctx.nodes if gradient is not None else ():
            gradient = node(gradient) if callable(node) else node.apply(gradient)[0]
        return gradient, None, None


def gradient_target(tensor: Tensor | None) -> Tensor | None:
    """What an autograd node takes in place of `tensor`, whose values it does not read from there.

    Its type is the one that the gradient should have, since a parameter may ask for FP32.
    """
    if tensor is None or torch.compiler.is_compiling() or not tensor.requires_grad:
        return tensor
    nodes, node = [], tensor.grad_fn
    while node is not None and node.name().startswith(_REARRANGEMENTS):
        nodes.append(node)
        node = node.next_functions[0][0]
    leaf = tensor if tensor.is_leaf else getattr(node, "variable", None)
    if leaf is None or not _wants_float32(leaf):
        return tensor
    target: Tensor = _Unrounded.apply(leaf, tensor.detach(), nodes)
    return target


def unflattened(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """A new result in its final shape. FSDP2 loses its hook on a view that is changed in place."""
    if len(shape) == 2:
        return matrix
    if not matrix.requires_grad:
        return matrix.view(*shape)
    result: Tensor = torch.ops.aten._unsafe_view.default(matrix, shape)
    return result
