import os
from pathlib import Path

from torch import Tensor

from ragtile._checkpoints import markers
from ragtile._checkpoints.files import open_checkpoint
from ragtile._formats import with_aligned_rows
from ragtile._quantized import Quantized


def _align(weight: Quantized) -> Quantized:
    """Aligning the rows once here spares a GEMM from copying them on every call."""
    weight.data = with_aligned_rows(weight.data)
    return weight


def load(path: str | os.PathLike[str]) -> dict[str, Tensor | Quantized]:
    """Reads a safetensors file or a model's folder, sharded or not, into CPU memory.

    Each quantized weight is one `Quantized` with its scales, under the name that the weight has
    in the unquantized model. Every other tensor is returned as it is stored. The convention is
    read from the checkpoint's marker; quantized tensors that have none are an error.
    """
    with open_checkpoint(Path(path)) as checkpoint:
        readers = markers.readers(checkpoint)
        plain = {name: checkpoint.read(name) for name in checkpoint.tensors}

    quantized = {}
    for name, read in readers.items():
        try:
            quantized[name] = _align(read(plain, name))
        except KeyError as missing:
            raise ValueError(f"{path} lacks {missing}, a part of the quantized {name}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} in {path} cannot be read: {error}") from None
        if name in plain:
            raise ValueError(f"{path} has {name} both quantized and not")
    if part := markers.first_quantized_part(plain):
        raise ValueError(
            f"{part} in {path} is a part of a quantized weight, but no marker says how to read it"
        )
    return dict(sorted((plain | quantized).items()))
