"""The weight that a model's quantized linear layer shows to code that does not call the layer."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import ragtile


def _refuse_write(how: str) -> TypeError:
    return TypeError(f"the model changes a quantized weight in place, with {how}")


class VisibleWeight(Tensor, ragtile.Quantized):  # type: ignore[misc]
    """A `Quantized` to ragtile. To PyTorch it is the values, which are decoded at first use."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_hf_initialized = True
    data: Any = None  # This hides the tensor's own, so that each instance can give its codes.
    nbytes = ragtile.Quantized.nbytes
    _weight: ragtile.Quantized

    @staticmethod
    def __new__(cls: Any, weight: ragtile.Quantized, dtype: torch.dtype) -> Any:
        return Tensor._make_wrapper_subclass(cls, weight.shape, dtype=dtype, device=weight.device)

    def __init__(self, weight: ragtile.Quantized, dtype: torch.dtype) -> None:
        vars(self).update(vars(weight), _weight=weight)

    @cached_property
    def _decoded(self) -> Tensor:
        """A fused loss takes many slices of one head."""
        return ragtile.dequantize(self._weight, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if function._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise _refuse_write(function.overloadpacket.__name__)
        args, kwargs = tree_map_only(cls, lambda weight: weight._decoded, (args, kwargs))
        return function(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A move alone keeps it quantized."""
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.device | str | int):
            return VisibleWeight(self._weight.to(args[0]), self.dtype)
        return super().to(*args, **kwargs)

    def __setitem__(self, *_: object) -> None:
        raise _refuse_write("an assignment")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return VisibleWeight, (self._weight, self.dtype)

    def __deepcopy__(self, memo: Any) -> "VisibleWeight":
        return VisibleWeight(copy.deepcopy(self._weight, memo), self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._weight)
