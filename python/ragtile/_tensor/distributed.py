"""DTensors. Importing their class would slow the import of ragtile."""

from typing import Any

import torch
from torch import Tensor


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local_part(value: Any) -> Any:
    if not is_dtensor(value):
        return value
    return (
        value.to_local() if value.requires_grad and torch.is_grad_enabled() else value._local_tensor
    )
