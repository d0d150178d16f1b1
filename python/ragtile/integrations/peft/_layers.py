"""Which layers are ragtile's, and how they look to PEFT while it chooses its targets."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ragtile.integrations.transformers._implementation import is_fp8, is_on_ragtile, stacks_of
from ragtile.integrations.transformers._modules import QuantizedExperts
from ragtile.nn import QuantizedLinear


def is_quantized(layer: nn.Module) -> bool:
    is_ours = isinstance(layer, QuantizedLinear | QuantizedExperts)
    return is_ours or (is_on_ragtile(layer) and is_fp8(layer))


def is_stack(layer: nn.Module, name: str) -> bool:
    has_stacks = isinstance(layer, QuantizedExperts) or is_on_ragtile(layer)
    return has_stacks and name in stacks_of(layer)


def is_transposed(experts: Any) -> bool:
    """Whether PEFT sees the stacks as `[E, K, N]`."""
    is_replaced = isinstance(experts, QuantizedExperts)
    return bool(experts.was_transposed if is_replaced else experts.is_transposed)


def stand_in(layer: Any, name: str) -> nn.Parameter:
    """The shape, type and device that a quantized weight would have if it were plain. No values."""
    if isinstance(layer, QuantizedExperts):
        shape = layer.plain_shapes[name]
    else:
        shape = getattr(layer, name).shape
    dtype = getattr(getattr(layer, "config", None), "dtype", None) or torch.float32
    device = next(layer.parameters()).device
    nothing: Tensor = torch.full((), torch.nan, dtype=dtype, device=device)
    return nn.Parameter(nothing.expand(shape), requires_grad=False)


@functools.cache
def _also_linear(kind: type) -> type:
    return type(kind.__name__, (kind, nn.Linear), {})


def _disguise(layer: Any) -> None:
    own = layer._parameters
    names = list(layer.plain_shapes) if isinstance(layer, QuantizedExperts) else ["weight"]
    # PEFT nests its wrappers in the parameters' order, and so names the adapter's tensors by it.
    plain = {name: own[name] if name in own else stand_in(layer, name) for name in names}
    kind: type = type(layer)
    layer._undisguised = kind, list(own)
    layer._parameters = plain | own
    if isinstance(layer, QuantizedLinear):
        layer.__class__ = _also_linear(kind)


def _reveal(layer: Any) -> None:
    layer.__class__, names = vars(layer).pop("_undisguised")
    layer._parameters = {name: layer._parameters[name] for name in names}


@contextlib.contextmanager
def looking_plain(model: nn.Module) -> Iterator[None]:
    """PEFT finds layers by `nn.Linear` and stacks by their names among the parameters.

    So it makes the same adapters here as on the unquantized model.
    """
    try:
        for layer in model.modules():
            if isinstance(layer, QuantizedLinear | QuantizedExperts):
                _disguise(layer)
        yield
    finally:
        for layer in model.modules():  # PEFT may have replicated some.
            if "_undisguised" in vars(layer):
                _reveal(layer)
