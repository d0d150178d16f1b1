"""Converts a checkpoint one tensor at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from rich.progress import Progress

from ragtile._checkpoints import advice, destination, markers
from ragtile._checkpoints.contents import Contents
from ragtile._checkpoints.convention import Convention, writer_for
from ragtile._checkpoints.file_warnings import file_warnings, is_one_of_several
from ragtile._checkpoints.files import CONFIG, Checkpoint, Json
from ragtile._checkpoints.readers.comfyui import HEADER_MARKER
from ragtile._checkpoints.refusal import refusal
from ragtile._checkpoints.report import Report, Row
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.shard import Entry, ShardWriter
from ragtile._checkpoints.source import Source, cache_scheme
from ragtile._checkpoints.weights import WeightQuantizer
from ragtile._checkpoints.writers import comfyui
from ragtile._checkpoints.writers.common import Writer
from ragtile._tensor.checks import check_method

if TYPE_CHECKING:
    from ragtile._checkpoints.architecture import Architecture


def _architecture(source: Source, writer: Writer) -> "Architecture | str":
    """Or the reason why there is none."""
    config = source.checkpoint.config
    if writer is comfyui:
        return "--target is comfyui"
    if "model_type" not in config:
        return f"{source.checkpoint.folder} has no {CONFIG} with a model_type"
    if not find_spec("transformers"):
        return "transformers is not installed"
    try:
        from ragtile._checkpoints.architecture import Architecture, empty_model

        model = Architecture(empty_model(config), source.headers)
        if model.recipes:
            return model
        cause = f"no tensor has a name that {type(model.model).__name__} knows"
    except Exception as error:  # Imports and constructors can raise anything.
        cause = " ".join(str(error).split()) or repr(error)
    return f"transformers could not describe this model ({cause})"


class Conversion:
    """Made from the source's headers alone, so most errors come before any work.

    `advance` is called with the size in bytes of each source tensor, once it is written.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        format: str,
        method: str,
        target: str,
        include: Sequence[str],
        exclude: Sequence[str],
        device: torch.device,
        advance: Callable[[int], None],
    ) -> None:
        self._advance, self._device = advance, device
        writer = writer_for(format, target)
        check_method("--method", method, format)
        self._source = source = Source(Contents(checkpoint), format)
        if writer is comfyui:
            comfyui.check({name: header.shape for name, header in source.headers.items()})
        found = _architecture(source, writer)
        self._model = None if isinstance(found, str) else found
        self._why_no_model = found if isinstance(found, str) else ""
        selection = Selection(source, self._model, format, writer, include, exclude)
        self._selection = selection
        layout = writer.layout(format)
        self._quantize = WeightQuantizer(source, selection, format, method, layout, device)
        headers = self._quantize.headers
        self._convention = Convention(
            headers, self._model, checkpoint.config, target, cache_scheme(checkpoint)
        )
        self._report = Report(format, method, self._convention.writer.NAME, device.type)
        self._names_in = defaultdict(list)
        for name in source.headers:
            self._names_in[checkpoint.tensors[source.contents.parts[name][0]].shard].append(name)

    def calibrate(self, text: str, origin: Path, progress: Progress) -> None:
        """Weights the search by what each layer is given when the model reads `text`."""
        if self._model is None:
            raise ValueError(
                f"--calibration runs the model in transformers, but {self._why_no_model}"
            )
        from ragtile._checkpoints.calibration import calibrate

        self._quantize.importance, self._report.calibration = calibrate(
            self._source, self._model, self._selection.chosen, text, origin, self._device, progress
        )

    def _entries_of(self, name: str) -> dict[str, Entry]:
        parts = self._convention.pack(name, self._quantize.headers[name])
        for part in parts.keys() - {name}:
            if part in self._source.headers:
                raise ValueError(f"quantizing {name} would overwrite {part}; --exclude it")
        return {part: Entry.like(tensor) for part, tensor in parts.items()}

    def _convert_tensor(self, name: str, shard: ShardWriter) -> None:
        weight, outcome = self._quantize(name)
        parts = self._convention.pack(name, weight)
        for part, tensor in parts.items():
            shard.write(part, tensor)
        shape, before = tuple(self._source.headers[name].shape), self._source.size(name)
        after = sum(tensor.nbytes for tensor in parts.values())
        self._report.rows.append(Row(name, shape, before, after, outcome))
        self._advance(before)

    def _write_file(self, path: Path, shards: Sequence[Path], marker: Json) -> dict[str, int]:
        names = [name for shard in shards for name in self._names_in[shard]]
        entries = {part: entry for name in names for part, entry in self._entries_of(name).items()}
        metadata = {"format": "pt"}
        for shard in shards:
            metadata |= self._source.checkpoint.metadata[shard]
        for source_marker in (markers.KEY, HEADER_MARKER):
            metadata.pop(source_marker, None)
        if markers.KEY in marker:
            metadata[markers.KEY] = json.dumps(marker[markers.KEY])
        with path.open("wb") as file:
            writer = ShardWriter(file, entries, metadata)
            for name in names:
                self._convert_tensor(name, writer)
        return {name: entry.size for name, entry in entries.items()}

    def write(self, path: Path) -> Report:
        checkpoint = self._source.checkpoint
        entries = self._convention.config_entries(self._selection.even)
        if "model_type" in checkpoint.config and is_one_of_several(checkpoint):
            entries |= refusal("one shard as the whole model")
        self._report.left_out = destination.write(path, checkpoint, entries, self._write_file)
        self._report.warnings += file_warnings(checkpoint, path)
        self._advise(path)
        return self._report

    def _advise(self, path: Path) -> None:
        report, headers, selection = self._report, self._quantize.headers, self._selection
        is_model = "model_type" in self._source.checkpoint.config and (path / CONFIG).exists()
        if self._convention.writer is comfyui:
            report.loading = [comfyui.LOADING]
        elif is_model:
            report.warnings += advice.refused_by_servers(headers)
            fault = self._convention.fault(selection.even)
            report.loading = list(advice.loading_model(path, self._why_no_model, fault))
        else:
            report.loading = [f"Load its tensors with ragtile.load({str(path)!r})."]
        report.warnings += advice.large_share_kept(headers, selection)
