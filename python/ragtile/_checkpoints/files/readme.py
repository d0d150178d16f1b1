"""Puts a section into a model's card, whose other bytes stay as they are."""

import re
from pathlib import Path

_NAME = "README.md"
_START, _END = b"<!-- ragtile -->", b"<!-- /ragtile -->"
_EARLIER = re.compile(_START + rb".*?" + _END + rb"\s*", re.DOTALL)
# The hub reads the metadata only at the very start.
_METADATA = re.compile(
    rb"(\xef\xbb\xbf)?(\s*---[ \t]*\r?\n(.*?\n)??---[ \t]*(\r?\n|\Z))?", re.DOTALL
)


def section_in(folder: Path) -> str:
    """That of an earlier conversion, if there is one."""
    path = folder / _NAME
    found = _EARLIER.search(path.read_bytes()) if path.is_file() else None
    return found[0].decode(errors="replace") if found else ""


def add_section(folder: Path, section: str) -> None:
    """It comes first, and replaces that of an earlier conversion."""
    path = folder / _NAME
    card = _EARLIER.sub(b"", path.read_bytes()) if path.exists() else b""
    metadata = _METADATA.match(card)
    assert metadata is not None  # It may be empty.
    head = metadata[0] + b"\n" * (metadata[4] == b"")
    ours = b"\n\n".join((_START, section.encode(), _END, b""))
    path.write_bytes(head + ours + card[metadata.end() :])
