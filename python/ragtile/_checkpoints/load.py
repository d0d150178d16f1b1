"""`load`."""

import os

import torch
from torch import Tensor

from ragtile._checkpoints.contents import Contents
from ragtile._checkpoints.files import open_checkpoint
from ragtile._tensor.quantized import Quantized


def load(
    path: str | os.PathLike[str], *, device: torch.device | str | int = "cpu"
) -> dict[str, Tensor | Quantized]:
    """Reads a safetensors file or a model's folder, sharded or not.

    Each quantized weight is one `Quantized` with its scales, under the name that the weight has
    in the unquantized model. Every other tensor is returned as it is stored. A weight's own
    tensors tell its format, but quantized tensors in a checkpoint with no marker are an error.

    Args:
        path: the file or folder. If there is none, it is taken as a Hugging Face Hub name.
        device: where the result lives. Each weight moves there before the next is read.
    """
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"device is {device!r}; it must be a torch.device, or its name or index")
    target = torch.device(device)
    with open_checkpoint(path, allow_adapter=True) as checkpoint:
        contents = Contents(checkpoint)
        if target.type == "meta":
            return contents.headers
        return {name: contents.read(name).to(target) for name in contents.headers}
