"""Converts a checkpoint one tensor at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from ragtile._checkpoints import advice
from ragtile._checkpoints.convention import Convention, check_symmetric, writer_for
from ragtile._checkpoints.files import destination
from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.entries import KEY, refusal
from ragtile._checkpoints.files.layout import CONFIG, Json
from ragtile._checkpoints.files.shard import Entry, ShardWriter
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.readers.comfyui import HEADER_MARKER
from ragtile._checkpoints.readers.contents import Contents, Headers
from ragtile._checkpoints.report import Report, Row
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.source import Source, cache_scheme
from ragtile._checkpoints.weights import WeightQuantizer
from ragtile._checkpoints.writers import comfyui
from ragtile._checkpoints.writers.common import WITH_ZERO_POINTS
from ragtile._tensor.checks import check_method


class Conversion:
    """Made from the source's headers alone, so most errors come before any work.

    Args:
        describe: gives the model of a config.json for some headers, or the reason why it cannot.

    Attributes:
        model: or else None, and then `why_no_model` has the reason.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        describe: Callable[[Json, Headers], Architecture | str],
        format: str,
        method: str,
        symmetric: bool,
        target: str,
        include: Sequence[str],
        exclude: Sequence[str],
        device: torch.device,
    ) -> None:
        writer, kind = writer_for(format, target), checkpoint.config.get("model_type")
        check_method("--method", method, format)
        check_symmetric("--asymmetric is given", symmetric, format)
        self.source = source = Source(Contents(checkpoint), format)
        found: Architecture | str = f"{checkpoint.folder} has no {CONFIG} with a model_type"
        if writer is comfyui:
            comfyui.check({name: header.shape for name, header in source.headers.items()})
            found = "--target is comfyui"
        elif kind is not None:
            found = describe(checkpoint.config, source.headers)
        self.model = None if isinstance(found, str) else found
        self.why_no_model = found if isinstance(found, str) else ""
        self.selection = selection = Selection(source, self.model, format, writer, include, exclude)
        options = comfyui.layout(format) if writer is comfyui else {"symmetric": symmetric}
        self.quantizer = WeightQuantizer(source, selection, format, method, options, device)
        headers, cache = self.quantizer.headers, cache_scheme(checkpoint)
        self._convention = Convention(headers, self.model, kind, cache, selection.even, target)
        scheme = format if symmetric else format + WITH_ZERO_POINTS
        self.report = Report(scheme, method, self._convention.writer.NAME, device.type)
        self._names_in = defaultdict(list)
        for name in source.headers:
            self._names_in[checkpoint.tensors[source.contents.parts[name][0]].shard].append(name)

    def _entries_of(self, name: str) -> dict[str, Entry]:
        parts = self._convention.pack(name, self.quantizer.headers[name])
        for part in parts.keys() - {name}:
            if part in self.source.headers:
                raise ValueError(f"quantizing {name} would overwrite {part}; --exclude it")
        return {part: Entry.like(tensor) for part, tensor in parts.items()}

    def _convert_tensor(self, name: str, shard: ShardWriter) -> None:
        weight, outcome = self.quantizer(name)
        parts = self._convention.pack(name, weight)
        for part, tensor in parts.items():
            shard.write(part, tensor)
        shape, before = tuple(self.source.headers[name].shape), self.source.size(name)
        after = sum(tensor.nbytes for tensor in parts.values())
        self.report.rows.append(Row(name, shape, before, after, outcome))

    def _write_file(
        self, advance: Callable[[int], None], path: Path, shards: Sequence[Path], marker: Json
    ) -> dict[str, int]:
        names = [name for shard in shards for name in self._names_in[shard]]
        entries = {part: entry for name in names for part, entry in self._entries_of(name).items()}
        metadata = {"format": "pt"}
        for shard in shards:
            metadata |= self.source.checkpoint.metadata[shard]
        for source_marker in (KEY, HEADER_MARKER):
            metadata.pop(source_marker, None)
        if KEY in marker:
            metadata[KEY] = json.dumps(marker[KEY])
        with path.open("wb") as file:
            writer = ShardWriter(file, entries, metadata)
            for name in names:
                self._convert_tensor(name, writer)
                advance(self.source.size(name))
        return {name: entry.size for name, entry in entries.items()}

    def write(self, path: Path, advance: Callable[[int], None]) -> None:
        """`advance` is called with the size in bytes of each source tensor, once it is written."""
        checkpoint = self.source.checkpoint
        entries = self._convention.config_entries()
        if "model_type" in checkpoint.config and advice.is_one_of_several(checkpoint):
            entries |= refusal("one shard as the whole model")
        write_file = partial(self._write_file, advance)
        self.report.left_out = destination.write(path, checkpoint, entries, write_file)
        self.report.warnings += advice.on_files(checkpoint, path)
        self._advise(path)

    def _advise(self, path: Path) -> None:
        report, headers, selection = self.report, self.quantizer.headers, self.selection
        is_model = "model_type" in self.source.checkpoint.config and (path / CONFIG).exists()
        if self._convention.writer is comfyui:
            report.loading = [comfyui.LOADING]
        elif is_model:
            report.warnings += advice.refused_by_servers(headers)
            report.warnings += advice.needs_marlin(headers)
            fault = self._convention.verdict.fault
            report.loading = list(advice.loading_model(path, self.why_no_model, fault))
        else:
            report.loading = [f"Load its tensors with ragtile.load({str(path)!r})."]
        report.warnings += advice.large_share_kept(headers, selection)
