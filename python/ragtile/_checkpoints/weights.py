"""Quantizes a checkpoint's weights a piece at a time, and measures what that loses."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from ragtile._checkpoints.choices import Choices
from ragtile._checkpoints.pieces import BLOCK, Piece, Pieces, amax_of
from ragtile._checkpoints.readers.contents import Weight
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.source import Source
from ragtile._checkpoints.writers import comfyui
from ragtile._checkpoints.writers.common import FP8_PER_TENSOR, is_integer, scheme_of
from ragtile._functional.quantize import dequantize, quantize
from ragtile._tensor.checks import FLOATS
from ragtile._tensor.formats import FP8_128X128, SEARCHED_FORMATS, ceil_div
from ragtile._tensor.quantized import Quantized
from ragtile._tensor.rearrange import empty
from ragtile._tensor.stacking import layout_of, stack_of

_CPU = torch.device("cpu")
_FLOAT32 = torch.finfo(torch.float32)
_FP8_MAX = 448
# As in `quantize`, but weights that readers fuse must share their global scale.
_NVFP4_MAX = {"nearest": 6 * _FP8_MAX, "search": 6 * 256}


def _norms(values: Tensor) -> list[float]:
    norms: list[float] = torch.linalg.vector_norm(values, dim=(1, 2), dtype=torch.float64).tolist()
    return norms


def _scale_for(amax: Tensor, limit: int) -> Tensor:
    # A subnormal scale would have no finite reciprocal to store.
    return (amax / limit).clamp(min=_FLOAT32.tiny).where(amax > 0, 1)


def _with_scales(values: Tensor, scales: Tensor) -> Quantized:
    q = empty(values.shape, FP8_128X128, values.device)
    q.scales.copy_(scales)
    steps = q.scales.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)
    q.data.copy_((values / steps[:, : q.shape[1], : q.shape[2]]).clamp(-_FP8_MAX, _FP8_MAX))
    return q


def _check_range(piece: Piece, q: Quantized, format: str) -> None:
    """`dequantize` saturates, and other readers do not. Rounding at most doubles a value."""
    for index, amax in enumerate(piece.amax):
        is_near = amax > _FLOAT32.max / 4
        if is_near and dequantize(q[index], torch.float32).abs().max() == _FLOAT32.max:
            name, _ = piece.matrices[index]
            raise ValueError(f"{name} holds a value that {format} rounds to infinity")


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
        self._pieces = Pieces(source, selection.transposed, device)
        self.importance: dict[str, Tensor] = {}
        self.headers: dict[str, Weight] = dict(source.headers)
        self.copied: set[str] = set()
        self._fused_with: dict[str, list[str]] = {}
        self._numbers = {name: number for number, name in enumerate(selection.chosen)}
        fused_sets, headers = defaultdict[Hashable, list[str]](list), dict[Hashable, Quantized]()
        for name, format in selection.chosen.items():
            self._fused_with[name] = fused_sets[selection.fused_set(name), format]
            self._fused_with[name].append(name)
            stored = source.headers[name]
            shape = (stored.mT if name in selection.transposed else stored).shape
            if (shape, format) not in headers:
                held_as = FP8_128X128 if format == FP8_PER_TENSOR else format
                headers[shape, format] = empty(shape, held_as, "meta", **self._layout(format))
            self.headers[name] = wanted = headers[shape, format]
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

    def _layout(self, format: str) -> dict[str, Any]:
        """The options of `quantize` that decide a weight's parts."""
        if self._in_comfyui_layout:
            return comfyui.layout(format)
        return {"symmetric": self._choices.symmetric or not is_integer(format)}

    def _shared_dims(self, name: str) -> tuple[int, ...]:
        """Those along which an FP8 matrix's blocks share their scale."""
        is_per_tensor = self._formats[name] == FP8_PER_TENSOR
        return (-2, -1) if is_per_tensor else tuple(self._selection.even.get(name, ()))

    def _kind(self, name: str) -> Hashable:
        """Equal for chosen weights that can be quantized together."""
        return (
            self._formats[name],
            layout_of(self._source.contents.headers[name]),
            self._shared_dims(name),
            *(name in each for each in (self.copied, self.importance, self._selection.transposed)),
        )

    def _with_shared_scales(self, name: str) -> Iterator[tuple[Piece, Quantized]]:
        shape = [ceil_div(size, BLOCK) for size in self.headers[name].shape]
        amax, start = torch.empty(shape, dtype=torch.float32, device=_CPU), 0
        for piece in self._pieces.of([name]):
            blocks = max_pool2d(piece.values.abs().float(), BLOCK, ceil_mode=True)[0]
            amax[start : start + len(blocks)] = blocks
            start += len(blocks)
        shared = amax.amax(self._shared_dims(name), keepdim=True)
        scales = _scale_for(shared, _FP8_MAX).expand_as(amax)
        for piece in self._pieces.of([name]):
            height = ceil_div(piece.values.shape[1], BLOCK)
            yield piece, _with_scales(piece.values, scales[:height])
            scales = scales[height:]

    def _global_scales(self, piece: Piece) -> Tensor:
        each = [
            max(self._pieces.amax((member, index)) for member in self._fused_with[name])
            for name, index in piece.matrices
        ]
        # A GPU would multiply by the limit's reciprocal, which gives other bits.
        amax = torch.tensor(each, dtype=torch.float32, device=_CPU)
        return _scale_for(amax, _NVFP4_MAX[self._choices.method]).to(self._device)

    def _importance(self, piece: Piece) -> Tensor:
        rows = [torch.atleast_2d(self.importance[name])[index] for name, index in piece.matrices]
        return torch.stack(rows).to(self._device)

    def _quantized(self, names: Sequence[str]) -> Iterator[tuple[Piece, Quantized]]:
        """Each piece of some weights of one kind, with what it became."""
        format = self._formats[names[0]]
        if self._shared_dims(names[0]):
            for name in names:
                yield from self._with_shared_scales(name)
            return
        options = self._layout(format)
        if format in SEARCHED_FORMATS:
            options["method"] = self._choices.method
        for piece in self._pieces.of(names):
            if format == "nvfp4":
                options["global_scale"] = self._global_scales(piece)
            if names[0] in self.importance:
                options["importance"] = self._importance(piece)
            q = quantize(piece.values, format, **options)
            _check_range(piece, q, format)
            yield piece, q

    def _header(self, name: str) -> Quantized:
        header = self.headers[name]
        assert isinstance(header, Quantized)
        return header

    def batches(self, names: Iterable[str]) -> Iterator[list[str]]:
        """For `convert`. Small matrices of one kind come together, as many as fill a piece."""
        by_kind = defaultdict(list)
        for name in names:
            is_matrix = name in self._formats and len(self.headers[name].shape) == 2
            if is_matrix and name not in self.copied:
                by_kind[self._kind(name)].append(name)
            else:
                yield [name]
        for alike in by_kind.values():
            count = max(self._pieces.matrices_in_piece(alike[0]), 1)
            yield from (alike[start : start + count] for start in range(0, len(alike), count))

    def convert(self, batch: Sequence[str]) -> tuple[list[Weight], dict[str, float]]:
        """The weights, on the CPU, and the relative error of each that is not kept."""
        first = batch[0]
        if first in self._selection.kept:
            return [self.read(first)], {}
        if first in self.copied:
            return [self._source.contents.read(first)], {first: 0.0}
        norms, errors = dict.fromkeys(batch, 0.0), dict.fromkeys(batch, 0.0)

        def measured(piece: Piece, q: Quantized) -> Quantized:
            gaps = dequantize(q, torch.float32).sub_(piece.values)
            for sums, values in ((norms, piece.values), (errors, gaps)):
                for (name, _), norm in zip(piece.matrices, _norms(values), strict=True):
                    sums[name] = math.hypot(sums[name], norm)
            return q

        header, pieces = self._header(first), (measured(*each) for each in self._quantized(batch))
        stack = stack_of(pieces, header, len(batch), _CPU)
        weights = [stack] if len(header.shape) == 3 else [stack[i] for i in range(len(batch))]
        return [*weights], {name: errors[name] / (norms[name] or 1) for name in batch}

    def global_scale_ids(self, names: Sequence[str]) -> Tensor:
        """Known without reading any weight."""
        numbers = [self._numbers[self._fused_with[name][0]] << 32 for name in names]
        matrices = torch.arange(math.prod(self.headers[names[0]].shape[:-2]), device=_CPU)
        return (torch.tensor(numbers, device=_CPU)[:, None] + matrices).flatten()

    def read_stack(self, names: Sequence[str], device: torch.device) -> Quantized:
        """What `load` would give from a converted folder, which stores reciprocal global scales."""

        def pieces() -> Iterator[Quantized]:
            for _, (*alike,) in groupby(names, self._kind):
                if alike[0] in self.copied:
                    yield self._source.contents.read_stack(alike, device)
                else:
                    yield from (q for _, q in self._quantized(alike))

        stack = stack_of(pieces(), self._header(names[0]), len(names), device)
        if stack.global_scale is not None:
            stack.global_scale.reciprocal_().reciprocal_()
        return stack

    def read(self, name: str) -> Weight:
        """On the CPU."""
        if name not in self._selection.kept:
            stack = self.read_stack([name], _CPU)
            return stack if len(self.headers[name].shape) == 3 else stack[0]
        tensor = self._source.read(name)
        # Other tensors, such as masks, may hold infinities on purpose.
        if name.endswith(("weight", "_proj")) and tensor.dtype in FLOATS and tensor.numel():
            amax_of([name], tensor)
        return tensor
