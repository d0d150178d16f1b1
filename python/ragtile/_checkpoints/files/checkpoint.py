"""Opens a model's safetensors files and reads from them."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ragtile._checkpoints.files import hub, layout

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
_CPU = torch.device("cpu")
_MOST_PINNED_BYTES = 1 << 26  # PyTorch never frees a pinned buffer.
# By their first bytes.
_OTHER_FILES = {
    b"GGUF": "a GGUF file, and ragtile reads only safetensors",
    **dict.fromkeys(
        (b"PK\x03\x04", b"\x80\x02"),
        "not a safetensors file but a pickle, which is never loaded",
    ),
    b"version https://git-lfs": "a Git LFS pointer and not the weights; run `git lfs pull`",
}


def _entry_point(folder: Path) -> Path:
    names = [path.name for path in folder.iterdir() if layout.is_present(path)]
    nested = chain(folder.glob("[!.]*/*"), folder.glob("[!.]*/*/*"))
    return folder / layout.entry_point(folder, names, (path.relative_to(folder) for path in nested))


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _buffer_like(header: torch.Tensor, bound_for: torch.device) -> torch.Tensor:
    pins = bound_for.type == "cuda" and header.nbytes <= _MOST_PINNED_BYTES
    return torch.empty(header.shape, dtype=header.dtype, device=_CPU, pin_memory=pins)


class Stored(NamedTuple):
    shard: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


class Checkpoint:
    """A model's configuration and headers. Tensors are read only when asked for.

    Each read opens its file anew, so threads share no position, and a model may have more shards
    than the process has file descriptors.

    Args:
        source: a file, a folder or, if there is no such path, a model on the Hugging Face Hub.
        subfolder: where the model is in `source`, which may be local.
        other_models: also download the models in sub-folders, such as a pipeline's text encoder.
        allow_adapter: if false, a PEFT adapter is refused.
        hub_options: `revision`, `token`, `cache_dir`, `local_files_only` and `force_download`.

    Attributes:
        path: the local file or folder that was opened.
        folder: holds the shards and `config.json`. In a pipeline, it is a sub-folder of `path`.
        config: the contents of `config.json`, if there is one.
        tensors: for each stored name, where the tensor is.
        hub_name: the model's name, if it came from the hub.
        not_downloaded: the files of a model on the hub that were skipped, relative to `path`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        subfolder: str | None = None,
        other_models: bool = False,
        allow_adapter: bool = False,
        **hub_options: Any,
    ) -> None:
        path, skipped = Path(source, subfolder or ""), list[PurePath]()
        self.hub_name = None if layout.is_present(Path(source)) else os.fspath(source)
        if (name := self.hub_name) is not None:
            path, skipped = hub.download(name, subfolder or "", other_models, **hub_options)
        self.path, self.not_downloaded = path, skipped
        self.tensors: dict[str, Stored] = {}
        self.metadata: dict[Path, dict[str, str]] = {}
        self._versions: dict[Path, tuple[int, int]] = {}

        entry = _entry_point(path / layout.denoiser(path)) if path.is_dir() else path
        self.folder = entry.parent
        self.index = entry if layout.is_index(entry.name) else None
        weight_map = layout.weight_map(entry) if self.index else {}
        self.shards = [self.folder / name for name in sorted(set(weight_map.values()))] or [entry]
        for shard in self.shards:
            self._add(shard)
        for name, shard_name in weight_map.items():
            if name not in self.tensors:
                raise ValueError(f"{entry} lists {name} in {shard_name}, but no shard has it")
        self.config = layout.read_optional_object(self.folder / layout.CONFIG)
        if not allow_adapter and self.shards[0].name.startswith("adapter_model"):
            settings = layout.read_optional_object(self.folder / layout.ADAPTER_CONFIG)
            base = settings.get("base_model_name_or_path")
            raise ValueError(
                f"{source} is a PEFT adapter and not a model; use its base model"
                f"{f', {base},' if base else ''} and add the adapter with PeftModel.from_pretrained"
            )

    def setting(self, key: str) -> Any:
        """From the configuration of the language model, or else of the whole."""
        text = self.config.get("text_config")
        return (text.get(key) if isinstance(text, dict) else None) or self.config.get(key)

    def _add(self, shard: Path) -> None:
        with shard.open("rb") as file:
            try:
                # This checks the header against the file, but does not give the offsets.
                with safe_open(shard, "pt", backend="pread"):
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            except SafetensorError as error:
                kinds = (kind for key, kind in _OTHER_FILES.items() if file.peek().startswith(key))
                kind = next(kinds, f"truncated, or is not a safetensors file ({error})")
                raise ValueError(f"{shard} is {kind}") from None
            start = file.tell()
            self._versions[shard] = _version(file.fileno())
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
        shape = stored.shape
        if stored.dtype not in DTYPES or (stored.dtype == "F4" and shape[-1] % 2):
            raise ValueError(f"{name} is {stored.dtype} {list(shape)}, which PyTorch cannot hold")
        if stored.dtype == "F4":  # safetensors counts values, and PyTorch counts pairs
            shape = (*shape[:-1], shape[-1] // 2)
        return torch.empty(shape, dtype=DTYPES[stored.dtype], device="meta")

    def _fill(self, buffers: Iterable[tuple[str, Any]], start: int = 0) -> None:
        # Pages of a mapped file would count as this process's memory until it is closed.
        for shard, in_shard in groupby(buffers, lambda pair: self.tensors[pair[0]].shard):
            with shard.open("rb") as file:
                for name, buffer in in_shard:
                    file.seek(self.tensors[name].offset + start)
                    is_whole = file.readinto(buffer) == len(buffer)
                    if not is_whole or _version(file.fileno()) != self._versions[shard]:
                        raise ValueError(f"{shard} changed before {name} could be read")

    def _read_into(
        self, tensor: torch.Tensor, names: Sequence[str], start: int = 0
    ) -> torch.Tensor:
        """Each name fills an equal share of it."""
        shares = tensor.view(-1).view(torch.uint8).numpy().reshape(len(names), -1)
        self._fill(zip(names, shares, strict=True), start)
        return tensor

    def read_bytes(self, names: Iterable[str]) -> dict[str, bytearray]:
        """For small tensors, this takes a fraction of `read`'s time."""
        buffers = {name: bytearray(self.tensors[name].size) for name in names}
        self._fill(buffers.items())
        return buffers

    def read(self, name: str) -> torch.Tensor:
        """The tensor as it is stored, on the CPU."""
        return self._read_into(_buffer_like(self.header(name), _CPU), [name])

    def read_stack(self, names: Sequence[str], bound_for: torch.device = _CPU) -> torch.Tensor:
        """Tensors of one shape and type, along a new first dimension.

        The stack is on the CPU, and may be pinned if it is `bound_for` a GPU.
        """
        header = self.header(names[0])
        stack = _buffer_like(header.expand(len(names), *header.shape), bound_for)
        return self._read_into(stack, names)

    def read_pieces(self, name: str, length: int, device: torch.device) -> Iterator[torch.Tensor]:
        """A tensor, `length` rows at a time. safetensors would read it all for each slice."""
        start = 0
        for header in self.header(name).split(length):
            yield self._read_into(_buffer_like(header, device), [name], start).to(device)
            start += header.nbytes
