"""What the readers share."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._tensor.quantized import Quantized

# Gives the stored tensor of a name, which may be on the meta device, or raises KeyError.
Take = Callable[[str], Tensor]
# Takes one weight's parts.
Reader = Callable[[Take], Quantized]
# The rows and columns that share a scale.
Block = tuple[int, int]


class Scheme(NamedTuple):
    """What a marker says about some weights.

    Attributes:
        target: a module that holds them, or `re:` and a pattern for it, or "" for all others.
        refusal: why they cannot be read, from `unreadable`.
    """

    target: str
    block: Block | None = None
    refusal: str | None = None


def unreadable(kind: str, evidence: str) -> str:
    """It follows the file's name in an error."""
    return f"has {kind}, which ragtile cannot read ({evidence})"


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
