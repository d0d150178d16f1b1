"""What a conversion did to each tensor."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from ragtile._checkpoints.writers.common import is_four_bit


def printable(text: str) -> str:
    """Escapes control characters, because names come from files and go to a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    source_size: int
    size: int
    format: str
    why_kept: str | None
    is_decoded: bool
    is_copied: bool

    def cells(self, error: float | None) -> tuple[str, ...]:
        outcome = "" if error is None else f"{error:.2%}"
        if self.is_copied:
            outcome = "copied"
        elif self.why_kept:
            outcome = "decoded" if self.is_decoded else f"kept: {self.why_kept}"
        sizes = decimal(self.source_size), decimal(self.size)
        return printable(self.name), str(list(self.shape)), *sizes, self.format, outcome


def _in_layer_order(row: Row) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), row.name)


@dataclass
class Report:
    rows: dict[str, Row]
    method: str
    convention: str
    device: str
    errors: dict[str, float] = field(default_factory=dict)
    left_out: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    calibration: str = ""
    readers: list[str] = field(default_factory=list)
    loading: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(row.size for row in self.rows.values())

    @property
    def source_size(self) -> int:
        return sum(row.source_size for row in self.rows.values())

    @property
    def readership(self) -> str:
        return f"Read by: {', '.join(self.readers)}."

    def shares(self) -> dict[str, float]:
        """Each format's share of the weights, from the largest down."""
        counts: Counter[str] = Counter()
        for row in self.rows.values():
            counts[row.format] += math.prod(row.shape)
        return {format: count / counts.total() for format, count in counts.most_common()}

    def _table(self) -> Iterator[str]:
        """Plain text, because a model can have 100,000 tensors and grep needs whole names."""
        table: list[tuple[str, ...]] = [("tensor", "shape", "before", "after", "format", "error")]
        rows = sorted(self.rows.values(), key=_in_layer_order)
        table += [row.cells(self.errors.get(row.name)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        pattern = "{:<{w[0]}}  {:<{w[1]}}  {:>{w[2]}}  {:>{w[3]}}  {:<{w[4]}}  {}"
        return (pattern.format(*cells, w=widths).rstrip() for cells in table)

    def _outcome(self, counts: Counter[str], is_dry: bool) -> str:
        """`counts` has the number of tensors in each quantized format."""
        of_all = f" of {len(self.rows)} tensors"
        if not counts:
            decoded = sum(row.is_decoded for row in self.rows.values())
            return f"{'Would decode' if is_dry else 'Decoded'} {decoded}{of_all} to BF16."
        parts: list[str] = []
        for format in filter(counts.__contains__, self.shares()):
            how = " with the search" * (self.method == "search" and is_four_bit(format))
            parts.append(f"{counts[format]}{'' if parts else of_all} to {format}{how}")
        what = f"{' and '.join(parts)} ({self.convention} convention)"
        return f"Would quantize {what}." if is_dry else f"Quantized {what} on {self.device}."

    def lines(self, *, is_dry: bool) -> Iterator[str]:
        yield from self._table()
        yield ""
        for path in self.left_out:
            yield f"Not copied: {printable(str(path))}"
        quantized = [row for row in self.rows.values() if not row.why_kept]
        counts = Counter(row.format for row in quantized if not row.is_copied)
        copied = sum(row.is_copied for row in quantized)
        if counts or not copied:
            yield self._outcome(counts, is_dry)
        if copied:
            verb = "Would copy" if is_dry else "Copied"
            yield f"{verb} {copied} tensors that the source already has in their format."
        if self.calibration:
            yield self.calibration
        yield f"Size: {decimal(self.source_size)} to {decimal(self.size)}."
        yield self.readership
        if self.errors:
            worst = max(sorted(self.errors), key=self.errors.__getitem__)
            yield f"Largest error: {self.errors[worst]:.2%}, in {printable(worst)}."
        for warning in self.warnings:
            yield f"warning: {printable(warning)}"
        if again := sum(row.is_decoded for row in quantized):
            yield f"Errors are against the source's values, and it had quantized {again} of these."
        if formats := {row.format for row in quantized}:
            share = sum(share for format, share in self.shares().items() if format in formats)
            yield f"{share:.1%} of the weights are quantized."
        yield from map(printable, self.loading)
