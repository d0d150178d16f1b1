"""Finds a model's safetensors files and reads from them."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
DTYPES = FLOAT_DTYPES | {
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

Json = dict[str, Any]


def as_object(value: object, origin: object) -> Json:
    if not isinstance(value, dict):
        raise ValueError(f"{origin} must be a JSON object")
    return value


def parse_object(text: str | bytes, origin: object) -> Json:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from None
    return as_object(value, origin)


def read_optional_object(path: Path) -> Json:
    return parse_object(path.read_bytes(), path) if os.path.lexists(path) else {}


def _entry_point(folder: Path) -> Path:
    """The index, or the only file of weights. The usual names win, in transformers' order."""
    for pattern in (WEIGHTS, INDEX, "[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        match sorted(file for file in folder.iterdir() if file.match(pattern)):
            case [file] if not file.match("*-[0-9]*-of-[0-9]*.safetensors"):
                return file
            case [_, *_] as files:
                names = ", ".join(file.name for file in files)
                raise ValueError(f"{folder} has no single index that says how to read {names}")
    raise FileNotFoundError(f"{folder} has no safetensors file; pickles are never loaded")


def _weight_map(index: Path) -> dict[str, str]:
    listing = parse_object(index.read_bytes(), index)
    weight_map = as_object(listing.get("weight_map"), f"weight_map in {index}")
    if not weight_map:
        raise ValueError(f"{index} lists no tensors")
    for shard in weight_map.values():
        if not isinstance(shard, str) or "/" in shard or not shard.endswith(".safetensors"):
            raise ValueError(
                f"{index} names the shard {shard!r}; it must be a .safetensors file in that folder"
            )
    return weight_map


class Stored(NamedTuple):
    shard: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


class Checkpoint:
    """A model's configuration and headers. Tensors are read only when asked for."""

    def __init__(self, path: Path, open_files: ExitStack) -> None:
        self.path = path
        self.folder = path if path.is_dir() else path.parent
        self.tensors: dict[str, Stored] = {}
        self.metadata: dict[Path, dict[str, str]] = {}
        self._files: dict[Path, Any] = {}

        entry = _entry_point(path) if path.is_dir() else path
        self.index = entry if entry.name.endswith(".safetensors.index.json") else None
        weight_map = _weight_map(entry) if self.index else {}
        self.shards = sorted({self.folder / shard for shard in weight_map.values()}) or [entry]
        for shard in self.shards:
            self._add(shard, open_files)
        for name, shard_name in weight_map.items():
            if name not in self.tensors:
                raise ValueError(f"{entry} lists {name} in {shard_name}, but no shard has it")
        self.config = read_optional_object(self.folder / CONFIG)

    def _add(self, shard: Path, open_files: ExitStack) -> None:
        with shard.open("rb") as file:
            try:
                # Pages of a mapped file would count as this process's memory until it is closed.
                opened = open_files.enter_context(safe_open(shard, "pt", backend="pread"))
            except SafetensorError as error:
                raise ValueError(
                    f"{shard} is truncated, or is not a safetensors file ({error})"
                ) from None
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        self._files[shard] = opened
        self.metadata[shard] = header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            if name in self.tensors:
                raise ValueError(f"{name} is in both {self.tensors[name].shard} and {shard}")
            first, end = entry["data_offsets"]
            shape = tuple(entry["shape"])
            self.tensors[name] = Stored(shard, entry["dtype"], shape, start + first, end - first)

    def header(self, name: str) -> torch.Tensor:
        """The tensor on the meta device."""
        stored = self.tensors[name]
        return torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device="meta")

    def read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[self.tensors[name].shard].get_tensor(name)
        return tensor

    def read_pieces(self, name: str, length: int) -> Iterator[torch.Tensor]:
        """A float tensor, `length` rows at a time. safetensors would read it all for each slice."""
        stored = self.tensors[name]
        (rows, *rest), dtype = stored.shape, FLOAT_DTYPES[stored.dtype]
        with stored.shard.open("rb") as file:
            file.seek(stored.offset)
            for row in range(0, rows, length):
                piece = torch.empty(min(length, rows - row), *rest, dtype=dtype)
                if file.readinto(piece.view(torch.uint8).numpy().data) != piece.nbytes:
                    raise ValueError(f"{stored.shard} was truncated while {name} was being read")
                yield piece


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    with ExitStack() as open_files:
        yield Checkpoint(path, open_files)
