"""The checks that need Python objects, or the names that Python callers know arguments by."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

import torch
from torch.autograd import forward_ad

from ragtile._tensor.formats import (
    ACTIVATION_FORMATS,
    METHODS,
    ROW_FORMATS,
    SEARCHED_FORMATS,
)

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def check_dtype(name: str, dtype: object, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype!r}; it must be {' or '.join(map(str, allowed))}")


def check_tensor(name: str, tensor: object, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}; it must be a torch.Tensor")
    check_dtype(name, tensor.dtype, dtypes)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested; it must be a dense tensor")


def check_sizes(name: str, shape: Sequence[int], sizes: Mapping[str, int | None]) -> None:
    """`sizes` names each dimension and gives its size, or None for any."""
    if len(shape) != len(sizes) or any(
        wanted is not None and size != wanted
        for size, wanted in zip(shape, sizes.values(), strict=True)
    ):
        axes = (axis if size is None else f"{axis} = {size}" for axis, size in sizes.items())
        raise ValueError(f"{name} has shape {list(shape)}; it must be [{', '.join(axes)}]")


def check_device(name: str, device: torch.device, wanted: torch.device) -> None:
    if device != wanted:
        raise ValueError(f"{name} is on {device}; it must be on {wanted} with the others")


def check_like(
    name: str,
    tensor: torch.Tensor,
    dtypes: Collection[torch.dtype],
    sizes: Mapping[str, int | None],
    device: torch.device | None = None,
) -> None:
    check_tensor(name, tensor, dtypes)
    check_sizes(name, tensor.shape, sizes)
    check_device(name, tensor.device, device or tensor.device)


def check_no_gradient(name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which this function cannot give it; "
            "detach it or call under torch.no_grad()"
        )


def check_first_derivative() -> None:
    """For a backward pass. `once_differentiable` would miss the case of a constant `dy`."""
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph is set, but ragtile's functions have no second derivative")


def in_forward_mode() -> bool:
    """Whether a tensor can have a tangent. Asking each tensor takes several times as long."""
    return forward_ad._current_level >= 0


def has_tangent(tensor: torch.Tensor) -> bool:
    return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def check_no_tangent(name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None and has_tangent(tensor):
        raise ValueError(f"{name} has a forward gradient, which this function cannot carry")


def check_inference(**tensors: torch.Tensor | None) -> None:
    """For a product with plain BF16 weights."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but plain BF16 weights are multiplied for inference "
                "only; call under torch.no_grad(), or to train use FP8 or quantized weights"
            )
        check_no_tangent(name, tensor)


def check_input(name: str, tensor: torch.Tensor, dtypes: Collection[torch.dtype]) -> None:
    check_tensor(name, tensor, dtypes)
    check_no_gradient(name, tensor)
    check_no_tangent(name, tensor)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")


def check_format(name: str, format: str, formats: Collection[str]) -> None:
    if format not in formats:
        raise ValueError(f"{name} has format {format}; it must be {' or '.join(formats)}")


def check_method(name: str, method: object, format: str) -> None:
    check_choice(name, method, METHODS)
    if method == "search" and format not in SEARCHED_FORMATS:
        able = ", ".join(SEARCHED_FORMATS)
        raise ValueError(f"{name} is 'search', but {format} has no search; only {able} have one")


def check_activation_format(value: object) -> None:
    if value is not None and not (isinstance(value, str) and value in ACTIVATION_FORMATS):
        choices = ", ".join(map(repr, ACTIVATION_FORMATS))
        raise ValueError(f"activation_format is {value!r}; it must be None or one of {choices}")


def check_takes_activations(name: str, format: str, activation_format: str | None) -> None:
    if activation_format is not None and activation_format not in ROW_FORMATS[format]:
        able = (each for each, rows in ROW_FORMATS.items() if activation_format in rows)
        raise ValueError(
            f"activation_format is {activation_format!r}, but {name} has format {format}; only "
            f"weights in {' or '.join(able)} take such activations"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def checked_max_sms(max_sms: int | None) -> int:
    if max_sms is None:
        return 0
    if not (isinstance(max_sms, Integral) and 0 < max_sms < 2**31):
        raise ValueError(f"max_sms is {max_sms!r}; it must be a positive integer or None")
    return int(max_sms)


def are_concrete(*sizes: int) -> bool:
    """Whether C++ can check these sizes. While tracing, each operator checks its own as it runs."""
    return not torch.compiler.is_compiling() and all(type(size) is int for size in sizes)
