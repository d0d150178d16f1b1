"""What the readers share."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._tensor.formats import ceil_div
from ragtile._tensor.quantized import Quantized

# Gives the stored tensor of a name, which may be on the meta device, or raises KeyError.
Take = Callable[[str], Tensor]
# Takes one weight's parts.
Reader = Callable[[Take], Quantized]
# The rows and columns that share a scale.
Block = tuple[int, int]
# The group size of a weight that has one scale for each row.
WHOLE_ROW = -1
REQUANTIZE = "convert the unquantized model with `ragtile quantize`"
_LEAST_GROUP = 32


class Groups(NamedTuple):
    """How INT4 codes share their scales. `has_index` means that a `g_idx` must be stored."""

    size: int
    is_symmetric: bool
    has_index: bool

    def number(self, columns: int) -> int:
        return 1 if self.size == WHOLE_ROW else ceil_div(columns, self.size)

    def of(self, columns: Tensor) -> Tensor:
        """The group that each of these columns is in."""
        return columns * 0 if self.size == WHOLE_ROW else columns // self.size


class Scheme(NamedTuple):
    """What a marker says about some weights.

    Attributes:
        target: a module that holds them, or `re:` and a pattern for it, or "" for all others.
        refusal: why they cannot be read, from `unreadable`.
    """

    target: str
    block: Block | None = None
    refusal: str | None = None
    groups: Groups | None = None


def unreadable(kind: str, evidence: str) -> str:
    """It follows the file's name in an error."""
    return f"has {kind}, which ragtile cannot read ({evidence}); {REQUANTIZE} instead"


def integer_obstacle(bits: object, size: object) -> str | None:
    """What to call integer weights with these settings, unless they can be read."""
    if bits != 4:
        return f"INT{bits} weights"
    if type(size) is int and (size == WHOLE_ROW or (size > 0 and size % _LEAST_GROUP == 0)):
        return None
    return f"INT4 weights in groups of {size!r}"


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_layer_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def stems(names: Collection[str], suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]


def dtype_of(checkpoint: Checkpoint, name: str) -> str | None:
    stored = checkpoint.tensors.get(name)
    return stored.dtype if stored else None


def holds_codes(checkpoint: Checkpoint, name: str) -> bool:
    """Whether there is such a matrix or stack, of a type that quantized data is stored in."""
    stored = checkpoint.tensors.get(name)
    code_dtypes = ("F8_", "F6_", "F4", "U8", "I8", "I16", "U16", "I32", "U32")
    return stored is not None and len(stored.shape) > 1 and stored.dtype.startswith(code_dtypes)
