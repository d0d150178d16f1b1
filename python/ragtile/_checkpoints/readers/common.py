"""What the readers share."""

from collections.abc import Callable, Collection, Mapping

from torch import Tensor

from ragtile._checkpoints.files import Checkpoint
from ragtile._tensor.quantized import Quantized

# Gives the stored tensor of a name, which may be on the meta device, or raises KeyError.
Take = Callable[[str], Tensor]
# For each quantized weight, a function that takes its parts.
Readers = Mapping[str, Callable[[Take, str], Quantized]]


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


def scaled_weights(checkpoint: Checkpoint, suffix: str) -> list[str]:
    """The weights that have a part with this suffix. `logit_scale` is no part of `logit`."""
    return [
        name
        for name in stems(checkpoint.tensors, suffix)
        if is_layer_weight(name)
        or holds_codes(checkpoint, name)
        or holds_codes(checkpoint, f"{name}_packed")
    ]
