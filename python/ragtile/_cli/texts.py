"""Reads the text that a model is calibrated or scored on."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ragtile._cli.common import cause_of

# Where it is, for errors, and a text or a record that has `messages`.
Document = tuple[str, str | dict[str, Any]]


class Text(NamedTuple):
    origin: str
    documents: list[Document]
    limit: int  # of tokens


# Tokens average about four characters, so this many of them surely fill a limit.
_CHARACTERS_PER_TOKEN = 16
_JSON = {".jsonl", ".ndjson", ".json"}
_DELIMITERS = {".csv": ",;", ".tsv": "\t"}
_LIKE_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_LINES_OF_LISTS = re.compile(r"\s*\[.*\][^\S\n]*\n\s*\[")
_DATASET = re.compile(r"(?P<name>[^:@]+)(:(?P<subset>[^:@]+))?(@(?P<split>[^:@]+))?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OF_SAVED_DATASET = ("state.json", "dataset_dict.json")
_PLAIN = {".txt", ".md"}
_RECORDS = {*_JSON, *_DELIMITERS, ".parquet", ".arrow"}
_ABOUT_A_FOLDER = ("readme", "license")


def _is_conversation(messages: object) -> bool:
    return isinstance(messages, list) and all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        for message in messages
    )


def _document(record: object, place: str) -> Document:
    if not isinstance(record, dict):
        problem = "is not a JSON object"
    elif (messages := record.get("messages")) is not None:
        if _is_conversation(messages):
            return place, {"messages": messages, "tools": record.get("tools")} if messages else ""
        problem = 'has "messages" that are not a list of objects with a "role" and a "content"'
    elif isinstance(text := record.get("text"), str):
        return place, text
    elif "text" in record:
        problem = 'has a "text" that is not a string'
    else:
        problem = f'has neither "text" nor "messages", but {", ".join(record) or "no keys"}'
    raise ValueError(f"{place} {problem}")


def _parsed(text: str, origin: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{origin}, line {line}, is not valid JSON: {error.msg}") from None


def _json_lines(lines: Iterable[str], origin: str) -> Iterator[Document]:
    for number, line in enumerate(lines, 1):
        if line := line.strip().lstrip("\ufeff"):  # Joined files have several byte order marks.
            yield _document(_parsed(line, origin, number), f"{origin}, line {number},")


def _table_rows(lines: Iterator[str], delimiters: str, origin: str) -> Iterator[Document]:
    csv.field_size_limit(2**31 - 1)
    header = next(lines, "")
    rows = csv.reader(
        chain([header], lines), delimiter=max(delimiters, key=header.count), strict=True
    )
    try:
        names = [name.strip() for name in next(rows, [])]
        for row in filter(any, rows):
            place = f"{origin}, line {rows.line_num},"
            if len(row) != len(names):
                raise ValueError(f"{place} has {len(row)} fields, but line 1 has {len(names)}")
            yield _document(dict(zip(names, row, strict=True)), place)
    except csv.Error as error:
        raise ValueError(f"{origin}, line {rows.line_num}, is not valid CSV: {error}") from None


def _is_zipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _suffix_of(path: Path) -> str:
    return (path.with_suffix("") if _is_zipped(path) else path).suffix.lower()


@contextmanager
def _opened(path: Path, origin: str) -> Iterator[Any]:
    try:
        with gzip.open(path) if _is_zipped(path) else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", "") or error
        raise OSError(f"{origin} cannot be read: {cause}") from None
    except UnicodeError as error:
        raise ValueError(f"{origin} is not UTF-8 text: {error}") from None


def _in_file(path: Path, origin: str, characters: int) -> Iterator[Document]:
    suffix = _suffix_of(path)
    with _opened(path, origin) as file:
        is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        stream = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig")
        if suffix in _DELIMITERS:
            yield from _table_rows(stream, _DELIMITERS[suffix], origin)
            return
        start = stream.read(characters)
        if not (suffix in _JSON or _LIKE_JSON.match(start)):
            yield origin, start
        elif start.lstrip().startswith("[") and not _LINES_OF_LISTS.match(start):
            for number, record in enumerate(_parsed(start + stream.read(), origin, 1), 1):
                yield _document(record, f"{origin}, record {number},")
        else:
            yield from _json_lines(chain(io.StringIO(start + stream.readline()), stream), origin)


def _plain_texts_in(folder: Path, origin: str) -> list[Path]:
    """As a data set, each of their lines would be a record, and their names would be splits."""
    relative = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    files = sorted(path for path in relative if not any(part[0] == "." for part in path.parts))
    plain = [f for f in files if _suffix_of(f) in _PLAIN and f.stem.lower() not in _ABOUT_A_FOLDER]
    if plain and (records := [file for file in files if _suffix_of(file) in _RECORDS]):
        raise ValueError(
            f"{origin} has both plain text, such as {plain[0]}, and records, such as {records[0]}; "
            "name a file, or a folder that has one kind"
        )
    return plain


def _in_dataset(name: str, origin: str) -> Iterator[Document]:
    if not find_spec("datasets"):
        raise ValueError(f"{origin} is no text file; for a data set, install ragtile[datasets]")
    import datasets

    try:
        if name.lower().endswith(".parquet"):
            records = datasets.IterableDataset.from_parquet(name)
        else:
            asked = _DATASET.fullmatch(name)
            assert asked is not None
            if any(Path(asked["name"], file).is_file() for file in _OF_SAVED_DATASET):
                saved = datasets.load_from_disk(asked["name"])
                splits = saved if isinstance(saved, dict) else {"train": saved}
            else:
                splits = datasets.load_dataset(asked["name"], asked["subset"], streaming=True)
            split = asked["split"] or ("train" if "train" in splits else next(iter(splits)))
            if split not in splits:
                raise LookupError(f"its splits are {', '.join(splits)}")
            records = splits[split]
        numbered = enumerate(records, 1)
        yield from ((f"{origin}, record {number},", record) for number, record in numbered)
    except Exception as error:  # It has errors of its own, and Arrow's.
        raise ValueError(f"{origin} cannot be read as a data set: {cause_of(error)}") from error


def _is_dataset(name: str) -> bool:
    path, asked = Path(name), _DATASET.fullmatch(name)
    if path.is_file():
        return path.suffix.lower() == ".parquet"
    if asked is None or Path(asked["name"]).is_dir():
        return asked is not None
    is_like_file = path.suffix.lower() in {*_PLAIN, *_RECORDS, ".gz"} or path.parent.is_dir()
    return bool(_HUB_NAME.fullmatch(asked["name"])) and not is_like_file


def read_text(option: str, name: str, tokens: int) -> Text:
    """Enough of a file or a data set to give that many tokens. The rest is not read."""
    origin, wanted = f"{option} {name}", tokens * _CHARACTERS_PER_TOKEN
    found: Iterable[Document]
    if Path(name).is_dir() and (files := _plain_texts_in(Path(name), origin)):
        found = chain(
            *(_in_file(Path(name, f), f"{option} {Path(name, f)}", wanted) for f in files)
        )
    elif _is_dataset(name):
        found = (_document(record, place) for place, record in _in_dataset(name, origin))
    else:
        found = _in_file(Path(name), origin, wanted)
    documents: list[Document] = []
    for place, content in found:
        if content := content.strip() if isinstance(content, str) else content:
            documents.append((place, content))
            wanted -= len(str(content))
        if wanted <= 0:
            break
    if not documents:
        raise ValueError(f"{origin} is empty")
    return Text(origin, documents, tokens)
