"""Turns whatever transformers raises into an error that says what was being done."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def explaining(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model's code can raise anything.
        cause = " ".join(str(error).split()) or repr(error)
        raise ValueError(f"{problem}: {cause}") from error
