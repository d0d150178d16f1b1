"""What a conversion did to each tensor."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal


def printable(text: str) -> str:
    """Escapes control characters, because names come from files and go to a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    source_size: int
    size: int
    outcome: float | str  # the error, or the reason that the tensor was kept

    def cells(self) -> tuple[str, ...]:
        outcome = self.outcome
        result = f"kept: {outcome}" if isinstance(outcome, str) else f"{outcome:.2%}"
        sizes = decimal(self.source_size), decimal(self.size)
        return printable(self.name), str(list(self.shape)), *sizes, result


def _in_layer_order(row: Row) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), row.name)


@dataclass
class Report:
    format: str
    method: str
    convention: str
    device: str
    rows: list[Row] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    calibration: str = ""
    loading: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(row.size for row in self.rows)

    def lines(self) -> Iterator[str]:
        """Plain text, because a model can have 100,000 tensors and grep needs whole names."""
        table: list[tuple[str, ...]] = [("tensor", "shape", "before", "after", "error")]
        table += [row.cells() for row in sorted(self.rows, key=_in_layer_order)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for cells in table:
            yield "{:<{w[0]}}  {:<{w[1]}}  {:>{w[2]}}  {:>{w[3]}}  {}".format(*cells, w=widths)
        yield ""
        for path in self.left_out:
            yield f"Not copied: {printable(str(path))}"
        errors = {row.name: row.outcome for row in self.rows if isinstance(row.outcome, float)}
        worst = max(errors, key=errors.__getitem__)
        how = " with the search" if self.method == "search" else ""
        yield (
            f"Quantized {len(errors)} of {len(self.rows)} tensors to {self.format}{how} "
            f"({self.convention} convention) on {self.device}."
        )
        if self.calibration:
            yield self.calibration
        yield f"Size: {decimal(sum(row.source_size for row in self.rows))} to {decimal(self.size)}."
        yield f"Largest error: {errors[worst]:.2%}, in {printable(worst)}."
        for warning in self.warnings:
            yield f"warning: {printable(warning)}"
        counts = {row.name: math.prod(row.shape) for row in self.rows}
        share = sum(map(counts.__getitem__, errors)) / sum(counts.values())
        yield f"{share:.1%} of the weights are quantized."
        yield from map(printable, self.loading)
