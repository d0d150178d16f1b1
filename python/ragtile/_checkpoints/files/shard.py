"""Writes a safetensors file one tensor at a time.

The safetensors package needs all of a file's tensors in memory at once.
"""

import json
import math
from typing import BinaryIO, NamedTuple

import torch

from ragtile._checkpoints.files.checkpoint import DTYPES

_ALIGNMENT = 16
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int

    @classmethod
    def like(cls, part: torch.Tensor) -> "Entry":
        return cls(_DTYPE_NAMES[part.dtype], tuple(part.shape), part.nbytes)


class ShardWriter:
    """Writes the header at once. The entries can then be filled in any order."""

    def __init__(self, file: BinaryIO, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
        header: dict[str, object] = {"__metadata__": metadata}
        self._offsets, end = {}, 0
        # The format allows no gaps, so the most aligned sizes go first to keep all aligned.
        for name in sorted(entries, key=lambda name: -math.gcd(entries[name].size, _ALIGNMENT)):
            dtype, shape, size = entries[name]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + size)}
            self._offsets[name] = end
            end += size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        self._start = file.write(len(text).to_bytes(8, "little") + text)
        self._file = file

    def write(self, name: str, tensor: torch.Tensor) -> None:
        self._file.seek(self._start + self._offsets[name])
        self._file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
