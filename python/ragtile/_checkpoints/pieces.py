"""Brings the weights that are to be quantized to the device, in pieces of a bounded size."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ragtile._checkpoints.source import Source
from ragtile._tensor.formats import FORMATS, FP8_128X128, round_up

BLOCK = FORMATS[FP8_128X128].block_rows
# A CPU's piece stays in its cache. A GPU's takes longer to copy than the host takes to launch.
_PIECE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 24}

# A weight's name, and the matrix's place in its stack.
Matrix = tuple[str, int]


class Piece(NamedTuple):
    """Whole matrices, or whole blocks of rows of one.

    Attributes:
        values: `[matrices, rows, K]`, all finite.
        amax: the largest magnitude in each.
    """

    matrices: list[Matrix]
    values: Tensor
    amax: list[float]


def amax_of(names: Sequence[str], values: Tensor) -> list[float]:
    """For each name's part of the values, which must be finite."""
    each = values.reshape(len(names), -1)
    found: list[float] = torch.maximum(each.amax(1), -each.amin(1)).abs().tolist()
    for name, amax in zip(names, found, strict=True):
        if not math.isfinite(amax):
            raise ValueError(f"{name} holds a NaN or an infinity")
    return found


def _ahead(pieces: Iterator[Piece], device: torch.device) -> Iterator[Piece]:
    """Another thread reads the next piece while the caller works on this one."""
    on_gpu = device.type == "cuda"
    follow = partial(torch.cuda.set_stream, torch.cuda.current_stream(device)) if on_gpu else None
    with ThreadPoolExecutor(1, initializer=follow) as thread:
        coming = thread.submit(next, pieces, None)
        while (piece := coming.result()) is not None:
            coming = thread.submit(next, pieces, None)
            yield piece


class Pieces:
    """The `transposed` stacks are stored as `[E, K, N]`, and their pieces are turned."""

    def __init__(self, source: Source, transposed: Container[str], device: torch.device) -> None:
        self._source, self._transposed, self._device = source, transposed, device
        self._elements = _PIECE_ELEMENTS[device.type]
        # Not tensors: a small one kept for each weight would fragment the heap.
        self._amax: dict[Matrix, float] = {}

    def matrices_in_piece(self, name: str) -> int:
        """Of this weight's shape. It is even if it can be, so that gate and up come together."""
        count = self._elements // math.prod(self._source.headers[name].shape[-2:])
        return count // 2 * 2 or count

    def _piece(self, matrices: list[Matrix], values: Tensor) -> Piece:
        names = [name for name, _ in matrices]
        amax = amax_of(names, values)
        if values.shape[1:] == self._source.headers[names[0]].shape[-2:]:
            self._amax.update(zip(matrices, amax, strict=True))
        return Piece(matrices, values.mT if names[0] in self._transposed else values, amax)

    def _read(self, names: Sequence[str]) -> Iterator[Piece]:
        source, device, count = self._source, self._device, self.matrices_in_piece(names[0])
        shape = source.headers[names[0]].shape
        if len(shape) == 3:
            for name in names:
                matrices = [(name, index) for index in range(shape[0])]
                for values in source.pieces(name, max(count, 1), device):
                    yield self._piece(matrices[: len(values)], values)
                    del matrices[: len(values)]
        elif count:
            for start in range(0, len(names), count):
                some = names[start : start + count]
                yield self._piece([(name, 0) for name in some], source.stack(some, device))
        else:
            rows = round_up(max(self._elements // shape[1], 1), BLOCK)
            for name in names:
                for values in source.pieces(name, rows, device):
                    yield self._piece([(name, 0)], values[None])

    def of(self, names: Sequence[str]) -> Iterator[Piece]:
        """In order. The weights must be stored alike."""
        return _ahead(self._read(names), self._device)

    def amax(self, matrix: Matrix) -> float:
        """It reads the weight, unless a piece has held the whole matrix."""
        if matrix not in self._amax:
            found: dict[Matrix, float] = defaultdict(float)
            for piece in self.of([matrix[0]]):
                for own, amax in zip(piece.matrices, piece.amax, strict=True):
                    found[own] = max(found[own], amax)
            self._amax.update(found)
        return self._amax[matrix]
