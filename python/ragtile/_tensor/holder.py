"""How a module holds a `Quantized` in its state.

The parts are integers, so that a cast leaves them alone. The rows are padded, so that a move keeps
them aligned.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ragtile._native import ROW_ALIGNMENT
from ragtile._tensor.formats import FORMATS
from ragtile._tensor.quantized import PARTS, Quantized, check_quantized, parts_of
from ragtile._tensor.rearrange import in_default_layout

# The format, the scale layout, the nibble order and K. INT4 adds the type of its scales.
Encoding = tuple[str, str, str, int, *tuple[str, ...]]


def encoding_of(q: Quantized) -> Encoding:
    encoding = q.format, q.scale_layout, q.nibble_order, q.shape[-1]
    if FORMATS[q.format].has_zero_points:
        return *encoding, str(q.scales.dtype).removeprefix("torch.")
    return encoding


def part_names(encoding: Encoding) -> tuple[str, str, str]:
    """Integers do not say which type of scales they hold, so the name does if there is a choice."""
    data, scales, extra = parts_of(encoding[0])
    return data, "_".join((*encoding[4:], scales)), extra


def as_integers(q: Quantized) -> dict[str, Tensor | None]:
    names = dict(zip(parts_of(q.format), part_names(encoding_of(q)), strict=True))
    parts: dict[str, Tensor | None] = dict.fromkeys(names.values())
    for name, part in q._parts().items():
        bits = part.detach().contiguous()
        if bits.dim() and bits.stride(-1) != 1:  # A lone column may have any stride.
            bits = bits.squeeze(-1).unsqueeze(-1)
        bits = bits.view(torch.int32 if bits.element_size() == 4 else torch.uint8)
        gap = -bits.shape[-1] % ROW_ALIGNMENT if name == "data" else 0
        parts[names[name]] = torch.nn.functional.pad(bits, (0, gap)) if gap else bits
    return parts


def check_bits(key: str, given: object, own: Tensor | None) -> None:
    """`load_state_dict` would convert a float's value to an integer, where its bits are meant."""
    if own is None or not isinstance(given, Tensor) or not given.is_floating_point():
        return
    # Bytes come back whole from a cast to any wider float.
    if own.dtype == torch.int32 or (own.dtype == torch.uint8 and given.element_size() == 1):
        raise TypeError(
            f"{key} holds floats, but it must hold a quantized weight's bits as {own.dtype}; "
            "when you cast a state, leave its integers alone"
        )


def _typed_part(name: str) -> Any:
    return property(lambda self: getattr(self.typed(), name))


class Held(Quantized):
    """A weight that is read from its integers. The operators take those as they are.

    Keeping typed views instead would hold on to the memory of a module that is offloaded.
    """

    data, scales, global_scale, zero_points = map(_typed_part, PARTS)

    def __init__(
        self, encoding: Encoding, data: Tensor, scales: Tensor, extra: Tensor | None
    ) -> None:
        self.format, self.scale_layout, self.nibble_order, columns, *chosen = encoding
        self.chosen_scale_dtype: torch.dtype | None = getattr(torch, *chosen) if chosen else None
        self.integers = data, scales, extra
        self.shape = data.shape[:-1] + (columns,)  # noqa: RUF005  (it stays a torch.Size)
        self.unused_columns = -columns % (ROW_ALIGNMENT * FORMATS[self.format].per_byte)

    @property
    def device(self) -> torch.device:
        return self.integers[0].device

    def typed(self) -> Quantized:
        spec, (data, scales, extra) = FORMATS[self.format], self.integers
        global_scale = extra if spec.has_global_scale else None
        if global_scale is not None and (data.dim(), global_scale.dim()) == (2, 1):
            global_scale = global_scale.view(())
        return Quantized(
            data[..., : spec.data_shape(self.shape)[-1]].view(spec.data_dtype),
            scales.view(self.chosen_scale_dtype or spec.scale_dtype),
            self.format,
            global_scale=None if global_scale is None else global_scale.view(torch.float32),
            zero_points=extra if spec.has_zero_points else None,
            scale_layout=self.scale_layout,
            nibble_order=self.nibble_order,
            shape=self.shape,
        )


def frozen(tensor: Tensor | None) -> torch.nn.Parameter | None:
    return None if tensor is None else torch.nn.Parameter(tensor.detach(), requires_grad=False)


class QuantizedModule(torch.nn.Module):
    """A module whose `Quantized` weights move with it, are in its state, and survive a cast."""

    def __init__(self) -> None:
        super().__init__()
        self._encodings: dict[str, Encoding] = {}

    @staticmethod
    def state_of(name: str, weight: Quantized) -> dict[str, Tensor | None]:
        """The entries that `hold` puts in the state. Their names and shapes tell the format."""
        parts = as_integers(in_default_layout(weight))
        if (scale := parts.get("global_scale")) is not None:
            parts["global_scale"] = torch.atleast_1d(scale)  # FSDP2 refuses a scalar parameter.
        return {f"{name}_{part}": tensor for part, tensor in parts.items()}

    @property
    def held_names(self) -> Collection[str]:
        return self._encodings.keys()

    def hold(self, name: str, weight: Quantized) -> None:
        """The parts become frozen parameters, because accelerate does not offload buffers."""
        check_quantized(name, weight)
        weight = in_default_layout(weight)
        for key in self._keys(name) if name in self._encodings else ():
            self._parameters.pop(key, None)
        self._encodings[name] = encoding_of(weight)
        for key, part in self.state_of(name, weight).items():
            self.register_parameter(key, frozen(part))

    def held(self, name: str) -> Quantized:
        """A view of the weight, as it is now."""
        return self._held(name).typed()

    def held_shape(self, name: str) -> torch.Size:
        """The weight's shape, even while its parts are sharded."""
        return self._held(name).shape

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for key in (key for name in self._encodings for key in self._keys(name)):
            check_bits(prefix + key, state.get(prefix + key), self._parameters.get(key))
        super()._load_from_state_dict(state, prefix, *arguments)

    def _held(self, name: str) -> Held:
        """The same, with no views made and nothing checked, for a call that is about to use it."""
        data, scales, extra = self._keys(name)
        tensor = self._tensor
        return Held(self._encodings[name], tensor(data), tensor(scales), tensor(extra))

    def _keys(self, name: str) -> tuple[str, str, str]:
        data, scales, extra = part_names(self._encodings[name])
        return f"{name}_{data}", f"{name}_{scales}", f"{name}_{extra}"

    def _tensor(self, name: str) -> Any:
        """`getattr`, which takes a module several times as long."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)
