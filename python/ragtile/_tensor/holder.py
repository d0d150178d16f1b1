"""How a module holds a `Quantized` in its state.

The parts are integers, so that a cast leaves them alone. The rows are padded, so that a move keeps
them aligned.
"""

import torch
from torch import Tensor

from ragtile._native import ROW_ALIGNMENT
from ragtile._tensor.formats import FORMATS
from ragtile._tensor.quantized import Quantized
from ragtile._tensor.rearrange import in_default_layout

# The format, the scale layout, the nibble order and K.
Encoding = tuple[str, str, str, int]


def encoding_of(q: Quantized) -> Encoding:
    return q.format, q.scale_layout, q.nibble_order, q.shape[-1]


def _bits(part: Tensor) -> Tensor:
    return part.detach().view(torch.int32 if part.element_size() == 4 else torch.uint8).contiguous()


def as_integers(q: Quantized) -> dict[str, Tensor | None]:
    data, gap = _bits(q.data), -q.data.shape[-1] % ROW_ALIGNMENT
    each = q._global_scales()
    return {
        "data": torch.nn.functional.pad(data, (0, gap)) if gap else data,
        "scales": _bits(q.scales),
        "global_scale": None if each is None else _bits(each),
    }


def from_integers(
    encoding: Encoding, data: Tensor, scales: Tensor, global_scale: Tensor | None
) -> Quantized:
    format, scale_layout, nibble_order, columns = encoding
    spec, shape = FORMATS[format], (*data.shape[:-1], columns)
    if global_scale is not None and (data.dim(), global_scale.dim()) == (2, 1):
        global_scale = global_scale.view(())
    return Quantized(
        data[..., : spec.data_shape(shape)[-1]].view(spec.data_dtype),
        scales.view(spec.scale_dtype),
        format,
        global_scale=None if global_scale is None else global_scale.view(torch.float32),
        scale_layout=scale_layout,
        nibble_order=nibble_order,
        shape=shape,
    )


def frozen(tensor: Tensor | None) -> torch.nn.Parameter | None:
    return None if tensor is None else torch.nn.Parameter(tensor.detach(), requires_grad=False)


def held_parts(name: str, weight: Quantized) -> dict[str, Tensor | None]:
    """With only one layout, the shapes in a state dict are enough to tell the formats apart."""
    parts = as_integers(in_default_layout(weight))
    if (global_scale := parts["global_scale"]) is not None:
        parts["global_scale"] = torch.atleast_1d(global_scale)  # FSDP2 refuses a scalar parameter.
    return {f"{name}_{part}": tensor for part, tensor in parts.items()}


class QuantizedModule(torch.nn.Module):
    """The parts are parameters, because accelerate does not offload buffers."""

    def __init__(self) -> None:
        super().__init__()
        self._encodings: dict[str, Encoding] = {}

    def _hold(self, name: str, weight: Quantized) -> None:
        self._encodings[name] = weight.format, "row_major", "low_first", weight.shape[-1]
        for key, part in held_parts(name, weight).items():
            self.register_parameter(key, frozen(part))

    def _held(self, name: str) -> Quantized:
        return from_integers(
            self._encodings[name],
            getattr(self, name + "_data"),
            getattr(self, name + "_scales"),
            getattr(self, name + "_global_scale"),
        )
