"""Turns texts and conversations into a model's tokens, in windows of one length."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ragtile.integrations.transformers._errors import explaining

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "*.spm", "tekken.json")
_WINDOW = 512
# With this many normal samples, a mean square is still uncertain by 18%.
LEAST_TOKENS = 64

# Where it is, for errors, and a text or a record that has `messages`.
Document = tuple[str, str | dict[str, Any]]


def tokenizer_in(folder: Path) -> Any:
    with explaining(f"could not use the tokenizer in {folder}"):
        if not any(chain(*map(folder.glob, _TOKENIZER_FILES))):
            raise FileNotFoundError("it has no tokenizer's files; copy those of the original model")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Without its files, transformers makes a tokenizer that has no vocabulary.
        names = sorted({"tokenizer.json", *tokenizer.vocab_files_names.values()})
        if tokenizer.vocab_files_names and not any((folder / name).exists() for name in names):
            raise FileNotFoundError(f"it has none of {', '.join(names)}")
    return tokenizer


def _text_of(content: str | dict[str, Any], tokenizer: Any) -> str:
    if isinstance(content, str):
        return content
    if not tokenizer.chat_template:
        raise ValueError('it has "messages", but the model has no chat template')
    messages, tools = content["messages"], content["tools"]
    return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))


def windows_of(
    origin: str, documents: Sequence[Document], limit: int, tokenizer: Any, config: Any
) -> list[list[int]]:
    """At most `limit` tokens of the documents, one after another.

    Each window has the tokenizer's special tokens, which some models cannot do without.
    """
    plain, marked = (tokenizer("a", add_special_tokens=on).input_ids for on in (False, True))
    start = marked.index(plain[0])
    before, after = marked[:start], marked[start + len(plain) :]
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or _WINDOW
    size = min(positions if positions > 0 else _WINDOW, _WINDOW, limit)
    length = size - len(before) - len(after)
    wanted = limit - math.ceil(limit / size) * (size - length)

    ids: list[int] = []
    for place, content in documents:
        if len(ids) >= wanted:
            break
        with explaining(f"{place} cannot be tokenized"):
            text = _text_of(content, tokenizer)
            own = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if not ids and own[: len(before)] == before:  # A chat template has added them too.
            own = own[len(before) :]
        elif ids and isinstance(content, str) and tokenizer.eos_token_id is not None:
            ids.append(tokenizer.eos_token_id)
        ids += own
    del ids[wanted:]
    windows = [[*before, *ids[i : i + length], *after] for i in range(0, len(ids), length)]
    if (tokens := sum(map(len, windows))) < LEAST_TOKENS:
        raise ValueError(f"{origin} has {tokens} tokens; it must have at least {LEAST_TOKENS}")
    return windows


def batches_of(windows: Sequence[list[int]], tokens: int) -> Iterator[Tensor]:
    """Each has windows of one length, and at most that many tokens unless it has one window."""
    for length, alike in groupby(windows, len):
        yield from torch.tensor(list(alike)).split(max(tokens // length, 1))
