"""Converts a checkpoint one tensor at a time."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ragtile._checkpoints import destination, markers, selection
from ragtile._checkpoints.files import FLOAT_DTYPES, Checkpoint, Json
from ragtile._checkpoints.report import Report, Row
from ragtile._checkpoints.shard import Entry, ShardWriter
from ragtile._checkpoints.weights import WeightQuantizer, check_finite
from ragtile._checkpoints.writers import comfyui, compressed_tensors, deepseek
from ragtile._checkpoints.writers.common import Writer
from ragtile._checks import check_choice
from ragtile._formats import FORMATS


def _writer(format: str, target: str) -> Writer:
    check_choice("--format", format, FORMATS)
    check_choice("--target", target, ("huggingface", "comfyui"))
    if target == "comfyui":
        check_choice("--format, for ComfyUI,", format, comfyui.WRITTEN_FORMATS)
        return comfyui
    if format == "fp8_128x128":
        return deepseek
    return compressed_tensors


def _check_unquantized(source: Checkpoint) -> None:
    low_precision = (
        name for name, stored in source.tensors.items() if stored.dtype[:2] in ("F8", "F6", "F4")
    )
    sign = markers.first_quantized_part(source.tensors) or next(low_precision, None)
    if sign or markers.quantization_config(source):
        raise ValueError(f"{source.path} is already quantized: it has {sign or markers.KEY}")


class Conversion:
    """Made from the source's headers alone, so most errors come before any work.

    `advance` is called with the size in bytes of each source tensor, once it is written.
    """

    def __init__(
        self,
        source: Checkpoint,
        format: str,
        target: str,
        include: Sequence[str],
        exclude: Sequence[str],
        device: torch.device,
        advance: Callable[[int], None],
    ) -> None:
        self._source = source
        self._advance = advance
        self._writer = _writer(format, target)
        _check_unquantized(source)
        self._kept = selection.reasons_to_keep(source, format, self._writer, include, exclude)
        chosen = [name for name in source.tensors if name not in self._kept]
        if not chosen:
            counts = Counter(self._kept.values()).most_common()
            reasons = "; ".join(f"{reason}: {count}" for reason, count in counts)
            raise ValueError(f"{source.path} has nothing to quantize ({reasons}); see --include")
        self._quantize = WeightQuantizer(
            source, chosen, format, self._writer.layout(format), device
        )
        marker = self._writer.marker(format, selection.layers(source, self._kept))
        self._marker: Json = {markers.KEY: marker} if marker else {}
        self._report = Report(format, self._writer.NAME, device.type)

    def _entries_of(self, name: str) -> dict[str, Entry]:
        stored = self._source.tensors[name]
        if name in self._kept:
            return {name: Entry(stored.dtype, stored.shape, stored.size)}
        parts = self._writer.pack(name, self._quantize.empty(name))
        for part in parts.keys() - {name}:
            if part in self._source.tensors:
                raise ValueError(f"quantizing {name} would overwrite {part}; --exclude it")
        return {part: Entry.like(tensor) for part, tensor in parts.items()}

    def _convert_tensor(self, name: str, shard: ShardWriter) -> None:
        stored = self._source.tensors[name]
        outcome: str | float
        if name in self._kept:
            parts, outcome = {name: self._source.read(name)}, self._kept[name]
            # Other tensors, such as masks, may hold infinities on purpose.
            if name.endswith(("weight", "_proj")) and stored.dtype in FLOAT_DTYPES:
                check_finite(name, parts[name])
        else:
            weight, outcome = self._quantize(name)
            parts = self._writer.pack(name, weight)
        for part, tensor in parts.items():
            shard.write(part, tensor)
        size = sum(tensor.nbytes for tensor in parts.values())
        self._report.rows.append(Row(name, stored.shape, stored.size, size, outcome))
        self._advance(stored.size)

    def _write_file(self, path: Path, shards: Sequence[Path], marker: Json) -> dict[str, int]:
        names = [name for name, stored in self._source.tensors.items() if stored.shard in shards]
        entries = {part: entry for name in names for part, entry in self._entries_of(name).items()}
        metadata = {"format": "pt"}
        for shard in shards:
            metadata |= self._source.metadata[shard]
        metadata |= {key: json.dumps(value) for key, value in marker.items()}
        with path.open("wb") as file:
            writer = ShardWriter(file, entries, metadata)
            for name in names:
                self._convert_tensor(name, writer)
        return {name: entry.size for name, entry in entries.items()}

    def write(self, path: Path) -> Report:
        self._report.left_out = destination.write(
            path, self._source, self._marker, self._write_file
        )
        return self._report
