"""A `WeightCache` that refreshes itself."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ragtile._training.weight_cache import WeightCache, check_trackable


def is_dtensor(value: object) -> bool:
    """Importing DTensor's class would slow the import of ragtile."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local_part(value: Any) -> Any:
    return value.to_local() if is_dtensor(value) else value


class AutomaticCache(WeightCache):
    """It follows every change that the host can see. Of a DTensor, it holds this rank's part."""

    # An optimizer that wraps others, as torchtitan's does, reports the same step a second time.
    _awaits_step = False

    @torch.inference_mode(False)  # A DTensor that was made outside it cannot be detached in it.
    def __init__(self, parameter: Tensor, transposed: bool, backward: bool) -> None:
        check_trackable(local_part(parameter.detach()))
        self._source, self._transposed, self._backward = parameter, transposed, backward
        self._allocate()

    @property
    def weight(self) -> Tensor:
        local: Tensor = local_part(self._source)
        return local.mT if self._transposed else local

    def follow(self) -> None:
        if self._is_stale():
            self.refresh()

    @torch.no_grad()
    def _current_stamp(self) -> tuple[object, ...]:
        # A DTensor and its local tensor count their versions separately.
        version = None if self._source.is_inference() else self._source._version
        return *super()._current_stamp(), version

    def _expect_step(self) -> None:
        self._awaits_step = True

    @_disable_dynamo
    def _expire(self) -> None:
        # A compiled or captured forward pass would not refresh it, so the step has to.
        if self._awaits_step or self._is_stale():
            self.refresh()
        self._awaits_step = False
