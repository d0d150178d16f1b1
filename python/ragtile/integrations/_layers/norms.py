"""Runs a model's RMSNorms as PyTorch's fused operator, where a sample shows that they are one.

transformers writes each as eight operators, which are a third of a decoder layer's host time.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from ragtile.integrations._wrapping import Method, wrap

_EPSILONS = ("variance_epsilon", "eps")


def _fused(norm: Any, epsilon: str, hidden: Tensor) -> Tensor:
    normalized = rms_norm(hidden, hidden.shape[-1:], None, getattr(norm, epsilon))
    result: Tensor = norm.weight * normalized.to(hidden.dtype)  # Autocast may have widened it.
    return result


def _forward(original: Method, norm: Any, *args: Any, **kwargs: Any) -> Any:
    epsilon = getattr(norm, "_fused_epsilon", "")
    hidden = args[0] if epsilon and len(args) == 1 and not kwargs else None
    # Classes differ in which of two types their result takes.
    if isinstance(hidden, Tensor) and hidden.dtype == norm.weight.dtype:
        return _fused(norm, epsilon, hidden)
    return original(norm, *args, **kwargs)


def _agrees(norm: nn.Module, epsilon: str) -> bool:
    """It must round in the same places too, so all but a few values are equal in BF16."""
    sample: Any = copy.deepcopy(norm).to_empty(device="cpu").bfloat16()
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(17, len(sample.weight), generator=generator).bfloat16()
    sample.weight.copy_(values[0])
    hidden = values[1:] * torch.logspace(-5, 2, 16, dtype=torch.bfloat16)[:, None]
    inputs = hidden, hidden.view(2, 8, -1), hidden.view(2, 2, 4, -1)
    pairs = ((_fused(sample, epsilon, each), sample(each)) for each in inputs)
    return all(
        (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        and (ours != theirs).float().mean() < 0.01
        for ours, theirs in pairs
    )


def _epsilon_of(module: nn.Module) -> str | None:
    """The name of that attribute, if it looks like an RMSNorm."""
    if not type(module).__name__.endswith("RMSNorm") or list(module.state_dict()) != ["weight"]:
        return None
    names = (name for name in _EPSILONS if isinstance(getattr(module, name, None), float))
    return next(names, None) if module.get_parameter("weight").dim() == 1 else None


def fuse_norms(model: nn.Module) -> None:
    agrees: dict[object, bool] = {}
    for norm in model.modules():
        if (epsilon := _epsilon_of(norm)) is None:
            continue
        kind: Any = type(norm)
        simple = (each for each in vars(norm).items() if isinstance(each[1], int | float | str))
        settings = kind, norm.get_parameter("weight").shape, *simple
        if settings not in agrees:
            try:
                with torch.device("cpu"), torch.no_grad():
                    agrees[settings] = _agrees(norm, epsilon)
            except Exception:  # Its code may want other arguments, or a GPU.
                agrees[settings] = False
        if agrees[settings]:
            if not hasattr(kind.forward, "_may_be_fused"):
                wrap(kind, "forward", _forward)
                kind.forward._may_be_fused = True
            vars(norm)["_fused_epsilon"] = epsilon


def unfuse_norms(model: nn.Module) -> None:
    for norm in model.modules():
        vars(norm).pop("_fused_epsilon", None)
