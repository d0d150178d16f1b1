"""`Quantized`, and the checks that its parts fit."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ragtile._tensor.checks import FLOATS, check_choice, check_device, check_tensor
from ragtile._tensor.formats import (
    BFLOAT16,
    FORMATS,
    FP8_1X128,
    NIBBLE_ORDERS,
    SCALE_LAYOUTS,
    Format,
    aligned_copy,
    is_per_row,
    with_aligned_rows,
)

PARTS = ("data", "scales", "global_scale", "zero_points")
_FLOAT32 = torch.finfo(torch.float32)


def parts_of(format: str) -> tuple[str, str, str]:
    """No format has more than three. The last may be None."""
    return "data", "scales", "zero_points" if FORMATS[format].has_zero_points else "global_scale"


def checked_format(format: str, scale_layout: str, nibble_order: str) -> Format:
    check_choice("format", format, FORMATS)
    check_choice("scale_layout", scale_layout, SCALE_LAYOUTS)
    check_choice("nibble_order", nibble_order, NIBBLE_ORDERS)
    spec = FORMATS[format]
    if scale_layout == "swizzled" and spec.scale_dtype.itemsize > 1:
        raise ValueError(f"scale_layout is 'swizzled', but {format} has only row-major scales")
    if nibble_order == "high_first" and spec.per_byte == 1:
        raise ValueError(f"nibble_order is 'high_first', but {format} has no nibbles")
    return spec


def check_rank(name: str, tensor: torch.Tensor, format: str, scale_layout: str) -> None:
    least = 2 if FORMATS[format].block_rows > 1 or scale_layout == "swizzled" else 1
    if tensor.dim() < least:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; {format} with {scale_layout} scales needs "
            f"{least} or more dimensions"
        )


def checked_global_scale(
    global_scale: torch.Tensor | float | None,
    format: str,
    like: torch.Tensor,
    *,
    allow_per_row: bool = False,
) -> torch.Tensor | None:
    """`like` has the leading dimensions and the device that the scale must fit."""
    if global_scale is None:
        return None
    if not FORMATS[format].has_global_scale:
        raise ValueError(f"global_scale is given, but {format} has none")
    if isinstance(global_scale, int | float | np.number):
        if not _FLOAT32.tiny * _FLOAT32.eps <= global_scale <= _FLOAT32.max:
            raise ValueError(f"global_scale is {global_scale}; it must be a positive float32")
        return torch.full((), float(global_scale), dtype=torch.float32, device=like.device)
    check_tensor("global_scale", global_scale, (torch.float32,))
    leading = tuple(like.shape[:-2])
    per_row = [(*like.shape[:-1], 1)] if allow_per_row and like.dim() > 1 else []
    shapes = (leading, (*leading, 1, 1), *per_row)
    if global_scale.numel() != 1 and global_scale.shape not in shapes:
        raise ValueError(
            f"global_scale has shape {list(global_scale.shape)}; it must be one value, or "
            f"{list(leading)} for one in each of the {math.prod(leading)} matrices"
            + (f", or {list(per_row[0])} for one in each row" if per_row else "")
        )
    check_device("global_scale", global_scale.device, like.device)
    return global_scale


def _check_scales(scales: torch.Tensor, format: str, shape: Sequence[int], layout: str) -> None:
    expected = FORMATS[format].scale_shape(shape, layout == "swizzled")
    if scales.shape == expected:
        return
    others = ""
    if format == FP8_1X128:
        per_channel, per_tensor = (*shape[:-1], 1), (*shape[:-2], *(1 for _ in shape[-2:]))
        if scales.shape in (per_channel, per_tensor):
            return
        others = f", or {list(per_channel)} per channel, or {list(per_tensor)} per tensor"
    raise ValueError(
        f"scales has shape {list(scales.shape)}; {format} of shape {list(shape)} with "
        f"{layout} scales needs {list(expected)}{others}"
    )


def _check_zero_points(zero_points: torch.Tensor, format: str, scales: torch.Tensor) -> None:
    if not FORMATS[format].has_zero_points:
        raise ValueError(f"zero_points is given, but {format} has none")
    check_tensor("zero_points", zero_points, (torch.uint8,))
    if zero_points.shape != scales.shape:
        raise ValueError(
            f"zero_points has shape {list(zero_points.shape)}; it must be {list(scales.shape)}, "
            "one for each scale"
        )
    check_device("zero_points", zero_points.device, scales.device)


def _as_dtype(part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Undoes `as_movable`. A view to the same type would drop a gradient without a word."""
    return part.view(dtype) if part.dtype == torch.uint8 != dtype else part


def as_movable(part: torch.Tensor) -> torch.Tensor:
    """PyTorch cannot index or join every one-byte float type, so those are viewed as bytes."""
    return part.view(torch.uint8) if part.element_size() == 1 else part


class Quantized:
    """Low-precision data with its scales. The tensors are wrapped, not copied.

    It is a pytree, whose leaves are those tensors.

    Args:
        data: `float8_e4m3fn`, or `uint8` with two 4-bit codes in each byte.
        scales: one for each block. `fp8_1x128` also takes one for each row, `[..., N, 1]`, or for
            each matrix, `[..., 1, 1]`. INT4 takes BF16, FP16 or FP32.
        format: `fp8_1x128`, `fp8_128x128`, `mxfp8`, `mxfp4`, `nvfp4`, `int4_g32`, `int4_g64` or
            `int4_g128`.
        global_scale: for `nvfp4`, one value, one for each matrix, or `[..., N, 1]` for each row.
        zero_points: for INT4, `uint8` with the shape of `scales`. Without them, each is 8.
        scale_layout: `row_major` or `swizzled`.
        nibble_order: `low_first` or `high_first`.
        shape: the logical shape, needed only for 4-bit codes with an odd last dimension.
    """

    zero_points: torch.Tensor | None = None  # Older pickles have none.

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        *,
        global_scale: torch.Tensor | float | None = None,
        zero_points: torch.Tensor | None = None,
        scale_layout: str = "row_major",
        nibble_order: str = "low_first",
        shape: Sequence[int] | None = None,
    ) -> None:
        spec = checked_format(format, scale_layout, nibble_order)
        check_tensor("data", data, (spec.data_dtype,))
        check_tensor("scales", scales, FLOATS if spec.has_zero_points else (spec.scale_dtype,))
        check_rank("data", data, format, scale_layout)
        check_device("scales", scales.device, data.device)
        if shape is None:
            shape = (*data.shape[:-1], data.shape[-1] * spec.per_byte)
        elif not isinstance(shape, tuple | list):
            raise TypeError(f"shape is {shape!r}; it must be a tuple of sizes")
        elif len(shape) == 0 or shape[-1] < 0 or spec.data_shape(shape) != data.shape:
            raise ValueError(
                f"shape is {list(shape)}, which does not fit {format} data of shape "
                f"{list(data.shape)}"
            )
        _check_scales(scales, format, shape, scale_layout)
        if global_scale is None and spec.has_global_scale:
            raise ValueError(f"global_scale is None; {format} needs one")
        if zero_points is not None:
            _check_zero_points(zero_points, format, scales)

        self.data = data
        self.scales = scales
        self.format = format
        self.global_scale = checked_global_scale(global_scale, format, data, allow_per_row=True)
        self.zero_points = zero_points
        self.scale_layout = scale_layout
        self.nibble_order = nibble_order
        self.shape = torch.Size(shape)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The bytes of all its parts, without the gaps that align the rows."""
        return sum(part.nbytes for _, part in _leaves(self))

    def __getitem__(self, index: Any) -> "Quantized":
        """Indexes a stack's leading dimensions as a tensor's. Integers and slices give views."""
        if len(self.shape) < 3:
            raise TypeError(f"only a stack can be indexed, and this has shape {list(self.shape)}")
        leading = index if isinstance(index, tuple) else (index,)
        if any(item is Ellipsis for item in leading[:-1]):
            raise IndexError(
                "an index follows ..., so it counts from the last dimension; a matrix's rows and "
                "columns cannot be indexed"
            )
        axes = sum(item is not None and item is not Ellipsis for item in leading)
        if axes > len(self.shape) - 2:
            raise IndexError(
                f"there are {axes} indices, but shape {list(self.shape)} allows "
                f"{len(self.shape) - 2}; a matrix's rows and columns cannot be indexed"
            )
        whole = (*leading, slice(None), slice(None))
        taken = self._map(lambda part: as_movable(part)[whole])
        if any(isinstance(item, list | torch.Tensor) for item in leading):
            taken.data = with_aligned_rows(taken.data)
        return taken

    def _parts(self) -> dict[str, torch.Tensor]:
        """The global scale is `[...]` for each matrix, or `[..., N, 1]` for each row."""
        parts = dict(_leaves(self))
        scale, leading = parts.get("global_scale"), self.shape[:-2]
        if scale is not None and not is_per_row(scale, self.data):
            is_shared = scale.numel() == 1
            parts["global_scale"] = (
                scale.reshape(()).expand(leading) if is_shared else scale.reshape(leading)
            )
        return parts

    def _matrices(self) -> dict[str, torch.Tensor]:
        """The parts, each with the leading dimensions of the data and two more."""
        parts = self._parts()
        return {
            k: v if v.dim() == len(self.shape) else v[..., None, None] for k, v in parts.items()
        }

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Quantized":
        return self._with_matrices({k: change(part) for k, part in self._matrices().items()})

    def _with_matrices(self, parts: dict[str, torch.Tensor]) -> "Quantized":
        """Undoes `_matrices`."""
        scale = parts.get("global_scale")
        if scale is not None and scale.shape[-2] == 1:
            scale = scale[..., 0, 0]
        return self._with_parts(parts["data"], parts["scales"], scale, parts.get("zero_points"))

    def _with_parts(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | None = None,
        zero_points: torch.Tensor | None = None,
    ) -> "Quantized":
        """Other matrices in this format and layout, with the same K."""
        spec = FORMATS[self.format]
        return Quantized(
            _as_dtype(data, spec.data_dtype),
            _as_dtype(scales, spec.scale_dtype),
            self.format,
            global_scale=global_scale,
            zero_points=zero_points,
            scale_layout=self.scale_layout,
            nibble_order=self.nibble_order,
            shape=(*data.shape[:-1], self.shape[-1]),
        )

    def to(self, device: torch.device | str | int) -> "Quantized":
        """The same values on `device`, laid out so that a GEMM need not copy them."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; to change the dtype, call ragtile.dequantize")
        moved = {name: part.to(device) for name, part in _leaves(self) if name != "data"}
        if moved["scales"] is self.scales:
            return self
        return self._with_parts(aligned_copy(self.data, moved["scales"].device), **moved)

    def __repr__(self) -> str:
        return (
            f"Quantized(format={self.format!r}, shape={list(self.shape)}, device='{self.device}', "
            f"scale_layout={self.scale_layout!r}, nibble_order={self.nibble_order!r})"
        )


def _leaves(q: Quantized) -> list[tuple[str, torch.Tensor]]:
    return [(name, getattr(q, name)) for name in PARTS if getattr(q, name) is not None]


def _context(q: Quantized) -> tuple[str, str, str, bool]:
    is_odd = FORMATS[q.format].per_byte == 2 and bool(q.shape[-1] % 2)
    return q.format, q.scale_layout, q.nibble_order, is_odd


def _from_leaves(leaves: Iterable[Any], context: tuple[str, str, str, bool]) -> Quantized:
    """Checks nothing, since tools that map over a tree put any object in place of its leaves."""
    q = Quantized.__new__(Quantized)
    q.format, q.scale_layout, q.nibble_order, is_odd = context
    vars(q).update(dict.fromkeys(PARTS), **dict(zip(parts_of(q.format), leaves, strict=False)))
    *leading, width = q.data.shape if isinstance(q.data, torch.Tensor) and q.data.dim() else [0]
    q.shape = torch.Size((*leading, width * FORMATS[q.format].per_byte - int(is_odd)))
    return q


pytree.register_pytree_node(
    Quantized,
    lambda q: ([part for _, part in _leaves(q)], _context(q)),
    _from_leaves,
    flatten_with_keys_fn=lambda q: (
        [(pytree.GetAttrKey(name), part) for name, part in _leaves(q)],
        _context(q),
    ),
    serialized_type_name="ragtile.Quantized",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
)
torch.serialization.add_safe_globals([Quantized])


def is_per_tensor(q: Quantized) -> bool:
    return q.format == FP8_1X128 and q.scales.shape[-2:] == (1, 1)


def global_scale_column(q: Quantized) -> torch.Tensor:
    """NVFP4's global scale as `[..., 1, 1]` or `[..., N, 1]`, which broadcasts over the data."""
    return q._matrices()["global_scale"]


def check_quantized(name: str, value: object) -> None:
    if not isinstance(value, Quantized):
        raise TypeError(
            f"{name} is of type {type(value).__name__}; it must be a Quantized, "
            "as ragtile.quantize returns"
        )


def weight_format(name: str, weight: object) -> str:
    """The format of a product's weight, which may be plain BF16."""
    if isinstance(weight, Quantized):
        return weight.format
    if not isinstance(weight, torch.Tensor):
        raise TypeError(
            f"{name} is of type {type(weight).__name__}; it must be a Quantized or a BF16 tensor"
        )
    check_tensor(name, weight, (torch.bfloat16,))
    return BFLOAT16
