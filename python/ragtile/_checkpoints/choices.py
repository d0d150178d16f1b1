"""What the user asks of a conversion."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ragtile._checkpoints.writers.common import is_integer
from ragtile._tensor.checks import check_choice, check_method
from ragtile._tensor.formats import SEARCHED_FORMATS

# As a format, it decodes a quantized tensor, and leaves any other as it is.
BF16 = "bf16"


class Words(NamedTuple):
    """How an error names the options."""

    format: str = "format"
    formats: str = "formats"
    method: str = "method"
    asymmetric: str = "symmetric is False"


class Choices(NamedTuple):
    """As in `Options`."""

    format: str
    formats: Mapping[str, str]
    method: str
    symmetric: bool
    include: Sequence[str]
    exclude: Sequence[str]

    @property
    def quantized_formats(self) -> list[str]:
        named = dict.fromkeys((self.format, *self.formats.values()))
        return [format for format in named if format != BF16]

    @property
    def searched_format(self) -> str | None:
        """One of the formats that has a search."""
        return next((each for each in self.quantized_formats if each in SEARCHED_FORMATS), None)

    def check_formats(self, known: Collection[str], words: Words) -> None:
        check_choice(words.format, self.format, [*known, BF16])
        for pattern, format in self.formats.items():
            check_choice(f"the format of {pattern!r} in {words.formats}", format, [*known, BF16])

    def check_options(self, words: Words) -> None:
        """Each applies to the formats that have it, so one such format is enough."""
        check_method(words.method, self.method, self.searched_format or self.format)
        if not (self.symmetric or any(map(is_integer, self.quantized_formats))):
            raise ValueError(
                f"{words.asymmetric}, but only INT4 has zero points, "
                f"and the format is {self.format}"
            )
