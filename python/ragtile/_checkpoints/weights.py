"""Quantizes a checkpoint's weights a few rows at a time, and measures what that loses."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from ragtile._checkpoints.choices import Choices
from ragtile._checkpoints.readers.contents import Weight
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.source import Source
from ragtile._checkpoints.writers import comfyui
from ragtile._checkpoints.writers.common import FP8_PER_TENSOR, is_integer, scheme_of
from ragtile._functional.quantize import dequantize, quantize
from ragtile._tensor.checks import FLOATS
from ragtile._tensor.formats import FORMATS, FP8_128X128, SEARCHED_FORMATS, ceil_div, round_up
from ragtile._tensor.quantized import Quantized
from ragtile._tensor.rearrange import empty

_PIECE_ELEMENTS = 1 << 19
_FP8_MAX = 448
_BLOCK = FORMATS[FP8_128X128].block_rows
# As in `quantize`, but weights that readers fuse must share their global scale.
_NVFP4_MAX = {"nearest": 6 * _FP8_MAX, "search": 6 * 256}


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def _check_finite(name: str, values: Tensor) -> None:
    if values.numel() and not all(map(math.isfinite, values.aminmax())):
        raise ValueError(f"{name} holds a NaN or an infinity")


def _scale_for(amax: Tensor, limit: int) -> Tensor:
    # A subnormal scale would have no finite reciprocal to store.
    return (amax / limit).clamp(min=torch.finfo(torch.float32).tiny).where(amax > 0, 1)


def _with_scales(piece: Tensor, scales: Tensor) -> Quantized:
    q = empty(piece.shape, FP8_128X128, piece.device)
    q.scales.copy_(scales)
    steps = q.scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    q.data.copy_((piece / steps[: len(piece), : piece.shape[1]]).clamp(-_FP8_MAX, _FP8_MAX))
    return q


class WeightQuantizer:
    """The source as it will be once it is quantized.

    Args:
        in_comfyui_layout: swizzle the scales, and order the nibbles, as ComfyUI does.

    Attributes:
        headers: every weight on the meta device.
        copied: the chosen weights that the source already has in their format.
        importance: for the search, that of the weights that have one.
    """

    def __init__(
        self,
        source: Source,
        selection: Selection,
        choices: Choices,
        device: torch.device,
        *,
        in_comfyui_layout: bool = False,
    ) -> None:
        self._source, self._selection, self._formats = source, selection, selection.chosen
        self._choices, self._device, self._in_comfyui_layout = choices, device, in_comfyui_layout
        self.importance: dict[str, Tensor] = {}
        # Not tensors: a small one kept for each weight would fragment the heap.
        self._global_scales: dict[str, float | list[float]] = {}
        self._fused_sets = defaultdict(list)
        self.headers: dict[str, Weight] = dict(source.headers)
        self.copied: set[str] = set()
        for name, format in selection.chosen.items():
            self._fused_sets[selection.fused_set(name), format].append(name)
            self.headers[name] = wanted = self._empty(name, "meta")
            if self._is_stored_as(name, wanted):
                self.headers[name] = source.contents.headers[name]
                self.copied.add(name)

    def _is_stored_as(self, name: str, wanted: Quantized) -> bool:
        """Not so if it must share a scale, which the source's writer may not have done."""
        stored, selection = self._source.contents.headers[name], self._selection
        shares_scale = wanted.global_scale is not None or self._formats[name] == FP8_PER_TENSOR
        return (
            isinstance(stored, Quantized)
            and not (shares_scale or name in selection.even or name in selection.transposed)
            and (scheme_of(stored), stored.scale_layout) == (scheme_of(wanted), wanted.scale_layout)
        )

    def _oriented(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.mT if name in self._selection.transposed else tensor

    def _layout(self, format: str) -> dict[str, Any]:
        """The options of `quantize` that decide a weight's parts."""
        if self._in_comfyui_layout:
            return comfyui.layout(format)
        return {"symmetric": self._choices.symmetric or not is_integer(format)}

    def _empty(self, name: str, device: str) -> Quantized:
        format = self._formats[name]
        shape = self._oriented(name, self._source.headers[name]).shape
        held_as = FP8_128X128 if format == FP8_PER_TENSOR else format
        return empty(shape, held_as, device, **self._layout(format))

    def _pieces(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Whole matrices of a stack, or a multiple of 128 rows, so that no block is split.

        Each piece comes with its first row. Callers fill preallocated tensors, because small
        results kept between pieces would fragment the heap to several times the weight's size.
        """
        shape = self.headers[name].shape
        length = max(_PIECE_ELEMENTS // math.prod(shape[1:]), 1)
        if len(shape) == 2:
            length = round_up(length, _BLOCK)
        for number, piece in enumerate(self._source.pieces(name, length)):
            on_device = piece.to(self._device)
            _check_finite(name, on_device)
            yield number * length, self._oriented(name, on_device)

    def _amax(self, name: str) -> Tensor:
        """The largest magnitude in each matrix."""
        row_amax = torch.empty(self.headers[name].shape[:-1], dtype=torch.float32)
        for start, piece in self._pieces(name):
            row_amax[start : start + len(piece)] = piece.abs().amax(-1)
        return row_amax.amax(-1)

    def _shared_scales(self, name: str) -> Tensor | None:
        """For an FP8 matrix whose blocks share their scale along some dimensions, each block's."""
        is_per_tensor = self._formats[name] == FP8_PER_TENSOR
        dims = [-2, -1] if is_per_tensor else self._selection.even.get(name)
        if not dims:
            return None
        amax = torch.empty(
            [ceil_div(size, _BLOCK) for size in self.headers[name].shape], dtype=torch.float32
        )
        for start, piece in self._pieces(name):
            blocks = max_pool2d(piece.abs().float()[None], _BLOCK, ceil_mode=True)[0]
            amax[start // _BLOCK :][: len(blocks)] = blocks
        return _scale_for(amax.amax(dims, keepdim=True), _FP8_MAX).expand_as(amax)

    def global_scale(self, name: str) -> Tensor:
        if name not in self._global_scales:
            members = self._fused_sets[self._selection.fused_set(name), self._formats[name]]
            amax = torch.stack([self._amax(member) for member in members]).amax(0)
            scale = _scale_for(amax, _NVFP4_MAX[self._choices.method])
            self._global_scales |= dict.fromkeys(members, scale.tolist())
        return torch.tensor(self._global_scales[name], dtype=torch.float32, device="cpu")

    def _quantize_piece(
        self, name: str, piece: Tensor, rows: slice, global_scale: Tensor | None
    ) -> Quantized:
        format = self._formats[name]
        options = self._layout(format)
        if format in SEARCHED_FORMATS:
            options["method"] = self._choices.method
        for_each_matrix = {"global_scale": global_scale, "importance": self.importance.get(name)}
        for option, value in for_each_matrix.items():
            if value is not None:
                options[option] = (value[rows] if piece.dim() == 3 else value).to(self._device)
        return quantize(piece, format, **options)

    def _quantized_pieces(self, name: str, weight: Quantized) -> Iterator[tuple[Tensor, Quantized]]:
        """Fills `weight`, and gives each piece with what it became."""
        if weight.global_scale is not None:
            weight.global_scale.copy_(self.global_scale(name))
        shared = self._shared_scales(name)
        scale_rows = 0
        for start, piece in self._pieces(name):
            rows = slice(start, start + len(piece))
            if shared is not None:
                q = _with_scales(piece, shared[scale_rows : ceil_div(rows.stop, _BLOCK)])
            else:
                q = self._quantize_piece(name, piece, rows, weight.global_scale)
            weight.data[rows] = q.data
            weight.scales[scale_rows : scale_rows + len(q.scales)] = q.scales
            if weight.zero_points is not None and q.zero_points is not None:
                weight.zero_points[rows] = q.zero_points
            scale_rows += len(q.scales)
            yield piece, q

    def __call__(self, name: str) -> tuple[Weight, float | None]:
        """The weight, on the CPU, with its relative error unless it is kept."""
        if name in self._selection.kept:
            tensor = self._source.read(name)
            # Other tensors, such as masks, may hold infinities on purpose.
            if name.endswith(("weight", "_proj")) and tensor.dtype in FLOATS:
                _check_finite(name, tensor)
            return tensor, None
        if name in self.copied:
            return self._source.contents.read(name), 0.0
        weight, norm, error = self._empty(name, "cpu"), 0.0, 0.0
        for piece, q in self._quantized_pieces(name, weight):
            norm = math.hypot(norm, _norm(piece))
            decoded = dequantize(q, torch.float32)
            # `dequantize` saturates, and other readers do not.
            if max(map(abs, decoded.aminmax())) == torch.finfo(torch.float32).max:
                raise ValueError(
                    f"{name} holds a value that {self._formats[name]} rounds to infinity"
                )
            error = math.hypot(error, _norm(decoded.sub_(piece)))
        return weight, error / norm if norm else 0.0

    def read(self, name: str) -> Weight:
        """What `load` would give from a converted folder, which stores reciprocal global scales."""
        weight, _ = self(name)
        if isinstance(weight, Quantized) and weight.global_scale is not None:
            weight.global_scale.reciprocal_().reciprocal_()
        return weight
