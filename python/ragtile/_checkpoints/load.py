import os
from pathlib import Path

from torch import Tensor

from ragtile._checkpoints.contents import Contents
from ragtile._checkpoints.files import open_checkpoint
from ragtile._quantized import Quantized


def load(path: str | os.PathLike[str]) -> dict[str, Tensor | Quantized]:
    """Reads a safetensors file or a model's folder, sharded or not, into CPU memory.

    Each quantized weight is one `Quantized` with its scales, under the name that the weight has
    in the unquantized model. Every other tensor is returned as it is stored. The convention is
    read from the checkpoint's marker; quantized tensors that have none are an error.
    """
    with open_checkpoint(Path(path)) as checkpoint:
        contents = Contents(checkpoint)
        return {name: contents.read(name) for name in contents.headers}
