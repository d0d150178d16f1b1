"""Converts a checkpoint a few tensors at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

import torch

from ragtile._checkpoints import advice, card, readership
from ragtile._checkpoints.choices import Choices
from ragtile._checkpoints.convention import Convention, general_writer
from ragtile._checkpoints.files import destination
from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.entries import KEY, refusal
from ragtile._checkpoints.files.layout import CONFIG, Json, is_safetensors
from ragtile._checkpoints.files.shard import Entry, ShardWriter
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.readers.comfyui import HEADER_MARKER
from ragtile._checkpoints.readers.contents import Contents, Headers
from ragtile._checkpoints.report import Report, Row
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.source import Source, cache_scheme, is_quantized_stack
from ragtile._checkpoints.weights import WeightQuantizer
from ragtile._checkpoints.writers import comfyui
from ragtile._checkpoints.writers.common import WITH_ZERO_POINTS, Tensors, Writer, is_integer
from ragtile._checkpoints.writers.diffusers import Denoiser


class Conversion:
    """Made from the source's headers alone, so most errors come before any work.

    Args:
        describe: gives the model of a config.json for some headers, or the reason why it cannot.
        writer: ComfyUI's or a `Denoiser`, or None for the conventions of language models.
        path: the destination.

    Attributes:
        model: or else None, and then `why_no_model` has the reason.
        report: it lacks only the errors and the files, until `write` has run.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        describe: Callable[[Json, Headers], Architecture | str],
        choices: Choices,
        writer: Writer | None,
        path: Path,
        device: torch.device,
    ) -> None:
        self._choices, self._path, kind = choices, path, checkpoint.config.get("model_type")
        self.source = source = Source(Contents(checkpoint))
        if not (choices.quantized_formats or source.encoded):
            raise ValueError(f"{checkpoint.path} has no quantized weights to decode")
        found: Architecture | str = f"{checkpoint.folder} has no {CONFIG} with a model_type"
        if writer is comfyui:
            comfyui.check({name: header.shape for name, header in source.headers.items()})
            found = "--target is comfyui"
        elif kind is not None:
            found = describe(checkpoint.config, source.contents.headers)
        self.model = None if isinstance(found, str) else found
        self.why_no_model = found if isinstance(found, str) else ""
        self.selection = selection = self._select(writer)
        self.quantizer = WeightQuantizer(
            source, selection, choices, device, in_comfyui_layout=writer is not None
        )
        headers, cache = self.quantizer.headers, cache_scheme(checkpoint)
        self._convention = Convention(headers, self.model, kind, cache, selection.even, writer)
        self._entries = {name: self._entries_of(name) for name in source.headers}
        self._is_shard = kind is not None and advice.is_one_of_several(checkpoint)
        self._is_model = kind is not None and not (self._is_shard or is_safetensors(path.name))
        self.report = self._plan(device)

    def _select(self, writer: Writer | None) -> Selection:
        """What is only decoded goes back to the names and shapes that every loader knows."""
        source, stored = self.source, self.model
        writer = writer or general_writer(self._choices.quantized_formats)

        def select() -> Selection:
            if stored and source.encoded:
                self.model = stored.with_headers(source.headers)
            return Selection(source, self.model, self._choices, writer)

        selection = select()
        if stored is None:
            return selection
        restored = [
            recipe
            for recipe in stored.recipes
            if (recipe.is_foreign and not selection.chosen)
            or (is_quantized_stack(recipe, stored.headers) and recipe.sources[0] in selection.kept)
        ]
        for recipe in restored:
            source.restore(stored, recipe)
        return select() if restored else selection

    def _entries_of(self, name: str) -> dict[str, Entry]:
        parts = self._convention.pack(name, self.quantizer.headers[name])
        for part in parts.keys() - {name}:
            if part in self.source.headers:
                raise ValueError(f"quantizing {name} would overwrite {part}; --exclude it")
        return {part: Entry.like(tensor) for part, tensor in parts.items()}

    def _row(self, name: str) -> Row:
        header, format = self.source.headers[name], self.selection.chosen.get(name)
        if format and is_integer(format) and not self._choices.symmetric:
            format += WITH_ZERO_POINTS
        is_copied = name in self.quantizer.copied
        return Row(
            name,
            tuple(header.shape),
            self.source.size(name),
            sum(entry.size for entry in self._entries[name].values()),
            format or str(header.dtype).removeprefix("torch."),
            self.selection.kept.get(name),
            is_decoded=name in self.source.encoded and not is_copied,
            is_copied=is_copied,
        )

    def _plan(self, device: torch.device) -> Report:
        convention, path, checkpoint = self._convention, self._path, self.source.checkpoint
        rows = {name: self._row(name) for name in self.source.headers}
        report = Report(rows, self._choices.method, convention.writer.NAME, device.type)
        if not self.selection.chosen:
            report.readers = ["any loader of the unquantized model"]
        elif convention.writer is comfyui:
            report.readers, report.loading = ["ComfyUI", "ragtile.load"], [comfyui.LOADING]
        elif isinstance(denoiser := convention.writer, Denoiser):
            report.readers = ["diffusers", "ragtile.load"]
            report.loading = [advice.loading_denoiser(denoiser.class_name, path, checkpoint)]
        elif self._is_model:
            report.readers = readership.readers_of(convention)
            report.warnings += readership.warnings_on(convention)
            fault = convention.verdict.fault
            report.loading = list(advice.loading_model(path, self.why_no_model, fault))
        else:
            report.readers = ["ragtile.load"]
            report.loading = [f"Load its tensors with ragtile.load({str(path)!r})."]
        if self._choices.format in self._choices.quantized_formats:
            report.warnings += advice.large_share_kept(self.quantizer.headers, self.selection)
        return report

    def _converted(self, batch: Sequence[str]) -> Tensors:
        weights, errors = self.quantizer.convert(batch)
        self.report.errors |= errors
        packed = map(self._convention.pack, batch, weights)
        return {part: tensor for parts in packed for part, tensor in parts.items()}

    def _write_file(
        self, advance: Callable[[int], None], path: Path, shards: Sequence[Path], marker: Json
    ) -> dict[str, int]:
        names = [name for shard in shards for name in self._names_in[shard]]
        entries = {part: entry for name in names for part, entry in self._entries[name].items()}
        metadata = {"format": "pt"}
        for shard in shards:
            metadata |= self.source.checkpoint.metadata[shard]
        for source_marker in (KEY, HEADER_MARKER):
            metadata.pop(source_marker, None)
        if KEY in marker:
            metadata[KEY] = json.dumps(marker[KEY])
        with ShardWriter(path, entries, metadata) as writer:
            for batch in self.quantizer.batches(names):
                writer.write(self._converted(batch))
                advance(sum(map(self.source.size, batch)))
        return {name: entry.size for name, entry in entries.items()}

    @cached_property
    def _names_in(self) -> dict[Path, list[str]]:
        """For each of the source's shards."""
        names = defaultdict(list)
        for name in self.source.headers:
            names[self.source.checkpoint.tensors[self.source.parts[name][0]].shard].append(name)
        return names

    def write(self, advance: Callable[[int], None]) -> None:
        """`advance` is called with the bytes of the source's tensors, as they are converted."""
        checkpoint, path = self.source.checkpoint, self._path
        entries = self._convention.config_entries()
        if self._is_shard:
            entries |= refusal("one shard as the whole model")
        write_file = partial(self._write_file, advance)
        contents = self.source.contents
        section = card.section(self.report, self._choices, contents) if self._is_model else None
        self.report.left_out = destination.write(path, checkpoint, entries, write_file, section)
        self.report.warnings[:0] = advice.on_files(checkpoint, path)
