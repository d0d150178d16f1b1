"""Tells the converter's user what to beware of, and how to load the result."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ragtile._checkpoints.misreadings import by_servers, by_transformers
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.source import Headers
from ragtile._checkpoints.writers.common import Writer

if TYPE_CHECKING:
    from ragtile._checkpoints.architecture import Architecture

_LARGE_SHARE = 1 / 3
_REASONS_SHOWN = 3
_FROM_PRETRAINED = "ragtile.integrations.transformers.from_pretrained"


def large_share_kept(headers: Headers, selection: Selection) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for name, reason in selection.kept.items():
        counts[reason] += headers[name].shape.numel()
    total = sum(header.shape.numel() for header in headers.values())
    if counts.total() >= _LARGE_SHARE * total:
        largest = counts.most_common(_REASONS_SHOWN)
        reasons = "; ".join(f"{reason}: {count / total:.1%}" for reason, count in largest)
        yield f"{counts.total() / total:.1%} of the weights were kept unquantized ({reasons})"


def misread(headers: Headers, model: "Architecture | None", writer: Writer) -> Iterator[str]:
    """One sentence for each kind of misreading."""
    examples: dict[tuple[str, str], str] = {}
    for reader, what, example in chain(
        by_transformers(headers, model, writer), by_servers(headers)
    ):
        examples.setdefault((reader, what), example)
    for (reader, what), example in examples.items():
        yield (
            f"{reader} can fail on or silently misread {what}, such as {example}; "
            f"{_FROM_PRETRAINED} and ragtile.load read them correctly"
        )


def loading(path: Path, *, is_model: bool) -> str:
    if is_model:
        return f"Load it with {_FROM_PRETRAINED}({str(path)!r})."
    return f"Load its tensors with ragtile.load({str(path)!r})."
