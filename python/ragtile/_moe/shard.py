"""One rank's experts, as a module's state."""

import torch
from torch import Tensor

from ragtile._held import as_integers, encoding_of, from_integers
from ragtile._moe.experts import Weights
from ragtile._quantized import Quantized
from ragtile._weight_cache import cached_or_plain, set_cache


class QuantizedBuffers(torch.nn.Module):
    """A copy of some matrices of a stack. Calling it returns them as a `Quantized`."""

    data: Tensor
    scales: Tensor
    global_scale: Tensor | None

    def __init__(self, stack: Quantized, matrices: slice) -> None:
        super().__init__()
        self._encoding = encoding_of(stack)
        for name, part in as_integers(stack[matrices]).items():
            self.register_buffer(name, None if part is None else part.clone())

    def get_extra_state(self) -> object:
        return self._encoding

    def set_extra_state(self, state: object) -> None:
        if state != self._encoding:
            raise ValueError(
                f"the state holds weights in {state}; this module's are {self._encoding}"
            )

    def forward(self) -> Quantized:
        return from_integers(self._encoding, self.data, self.scales, self.global_scale)


class Shard(torch.nn.Module):
    """Calling it returns both weights and both biases, as `moe` takes them."""

    def __init__(
        self,
        own: slice,
        gate_up: Quantized | Tensor,
        down: Quantized | Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
    ) -> None:
        super().__init__()
        self._is_plain = isinstance(gate_up, Tensor)

        def parameter(tensor: Tensor) -> torch.nn.Parameter:
            frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
            return torch.nn.Parameter(tensor.detach()[own].clone(), self._is_plain and not frozen)

        self.gate_up, self.down = (
            QuantizedBuffers(weights, own) if isinstance(weights, Quantized) else parameter(weights)
            for weights in (gate_up, down)
        )
        self.gate_up_bias, self.down_bias = (
            None if bias is None else parameter(bias) for bias in (gate_up_bias, down_bias)
        )

    def cache_weights(self, enabled: bool) -> None:
        if self._is_plain:
            set_cache(self, "gate_up", enabled)
            set_cache(self, "down", enabled)

    def forward(self) -> tuple[Weights, Weights, Tensor | None, Tensor | None]:
        gate_up, down = (
            cached_or_plain(self, name) if self._is_plain else getattr(self, name)()
            for name in ("gate_up", "down")
        )
        return gate_up, down, self.gate_up_bias, self.down_bias
