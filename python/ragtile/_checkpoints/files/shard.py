"""Writes a safetensors file a few tensors at a time.

The safetensors package needs all of a file's tensors in memory at once.
"""

import json
import math
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from ragtile._checkpoints.files.checkpoint import DTYPES

_ALIGNMENT = 16
_FLUSHED_BYTES = 1 << 26
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int

    @classmethod
    def like(cls, part: torch.Tensor) -> "Entry":
        return cls(_DTYPE_NAMES[part.dtype], tuple(part.shape), part.nbytes)


def _header(entries: dict[str, Entry], metadata: dict[str, str]) -> tuple[bytes, dict[str, int]]:
    """Also each entry's place in the file."""
    header: dict[str, object] = {"__metadata__": metadata}
    offsets, end = {}, 0
    # The format allows no gaps, so the most aligned sizes go first to keep all aligned.
    for name in sorted(entries, key=lambda name: -math.gcd(entries[name].size, _ALIGNMENT)):
        dtype, shape, size = entries[name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + size)}
        offsets[name] = end
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    start = len(text).to_bytes(8, "little") + text
    return start, {name: len(start) + offset for name, offset in offsets.items()}


class ShardWriter:
    """A context in which the entries can be filled in any order.

    One thread writes, and another flushes to the disk, while the caller makes the next tensors.
    """

    def __init__(self, path: Path, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
        header, self._offsets = _header(entries, metadata)
        self._file, self._threads, self._unflushed = path.open("wb"), ThreadPoolExecutor(2), 0
        self._writing: Future[Any] = self._threads.submit(self._file.write, header)
        self._flushing = self._writing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._file, self._threads:
            if failure is None:
                self._writing.result()
                self._flushing.result()

    def _write(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            self._file.seek(self._offsets[name])
            # `reshape` would leave a lone row or column its stride.
            flat = tensor.contiguous().as_strided([tensor.numel()], [1])
            self._file.write(flat.view(torch.uint8).numpy().data)

    def write(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """It may raise the error of an earlier call."""
        self._writing.result()
        if self._unflushed >= _FLUSHED_BYTES and self._flushing.done():
            self._flushing.result()
            self._flushing, self._unflushed = self._threads.submit(os.fdatasync, self._file), 0
        self._writing = self._threads.submit(self._write, tensors)
        self._unflushed += sum(tensor.nbytes for tensor in tensors.values())
