import torch

from ragtile._formats import FORMATS, aligned_copy
from ragtile._quantized import Quantized


class QuantizedBuffers(torch.nn.Module):
    """Some matrices of a stack as a module's state. Calling it returns them as a `Quantized`.

    They are held as integers, so that casting the module leaves them alone.
    """

    data: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None

    def __init__(self, stack: Quantized, matrices: slice) -> None:
        super().__init__()
        self._format, self._columns = stack.format, stack.shape[-1]
        self._layout = stack.scale_layout, stack.nibble_order
        data = aligned_copy(stack.data[matrices].view(torch.uint8), stack.device)
        self.register_buffer("data", data)
        self.register_buffer("scales", _bits(stack.scales[matrices]))
        each = stack.global_scale
        if each is not None:
            each = _bits(each.flatten().expand(stack.shape[0])[matrices])
        self.register_buffer("global_scale", each)

    def forward(self) -> Quantized:
        spec = FORMATS[self._format]
        each = None if self.global_scale is None else self.global_scale.view(torch.float32)
        return Quantized(
            self.data.view(spec.data_dtype),
            self.scales.view(spec.scale_dtype),
            self._format,
            global_scale=each,
            scale_layout=self._layout[0],
            nibble_order=self._layout[1],
            shape=(*self.data.shape[:-1], self._columns),
        )


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(torch.int32 if tensor.element_size() == 4 else torch.uint8).clone()
