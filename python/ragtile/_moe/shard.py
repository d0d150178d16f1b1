"""One rank's experts, as a module's state."""

import torch
from torch import Tensor

from ragtile._formats import FORMATS
from ragtile._moe.experts import Weights
from ragtile._native import ROW_ALIGNMENT
from ragtile._quantized import Quantized
from ragtile._weight_cache import cached_or_plain, set_cache


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().view(torch.int32 if tensor.element_size() == 4 else torch.uint8)


class QuantizedBuffers(torch.nn.Module):
    """Some matrices of a stack. Calling it returns them as a `Quantized`.

    They are held as integers so that a cast leaves them alone, and with padded rows so that a move
    keeps the row stride.
    """

    data: Tensor
    scales: Tensor
    global_scale: Tensor | None

    def __init__(self, stack: Quantized, matrices: slice) -> None:
        super().__init__()
        self._encoding = stack.format, stack.scale_layout, stack.nibble_order, stack.shape[-1]
        gap = (0, -stack.data.shape[-1] % ROW_ALIGNMENT)
        data = torch.nn.functional.pad(stack.data[matrices].view(torch.uint8), gap)
        self.register_buffer("data", data.contiguous())
        self.register_buffer("scales", _bits(stack.scales[matrices]))
        each = stack.global_scale
        if each is not None:
            each = _bits(each.flatten().expand(stack.shape[0])[matrices])
        self.register_buffer("global_scale", each)

    def get_extra_state(self) -> object:
        return self._encoding

    def set_extra_state(self, state: object) -> None:
        if state != self._encoding:
            raise ValueError(
                f"the state holds weights in {state}; this module's are {self._encoding}"
            )

    def forward(self) -> Quantized:
        format, scale_layout, nibble_order, columns = self._encoding
        spec, shape = FORMATS[format], (*self.data.shape[:-1], columns)
        each = None if self.global_scale is None else self.global_scale.view(torch.float32)
        return Quantized(
            self.data[..., : spec.data_shape(shape)[-1]].view(spec.data_dtype),
            self.scales.view(spec.scale_dtype),
            format,
            global_scale=each,
            scale_layout=scale_layout,
            nibble_order=nibble_order,
            shape=shape,
        )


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
