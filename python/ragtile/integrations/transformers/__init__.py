"""transformers models on ragtile."""

import os
from collections.abc import Sequence
from typing import Any

from ragtile.integrations.transformers import _methods
from ragtile.integrations.transformers._implementation import cache_weights, keep_in_bf16, register
from ragtile.integrations.transformers._loading import load_model
from ragtile.integrations.transformers._quantizer import RagtileConfig

__all__ = ["RagtileConfig", "cache_weights", "from_pretrained", "keep_in_bf16", "register"]

_methods.install()


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    format: str | None = None,
    method: str = "nearest",
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    activation_format: str | None = None,
    **options: Any,
) -> Any:
    """A transformers model whose quantized weights stay so and run on ragtile.

    Args:
        name: a model's folder, or its name on the Hugging Face hub.
        format: quantize to this while loading, as `ragtile quantize` would.
        method: with `format`, `nearest` or `search`, as in `quantize`.
        include: with `format`, patterns of tensors to quantize as well.
        exclude: with `format`, patterns of tensors to keep.
        activation_format: `fp8_1x128` multiplies every MXFP4 weight by FP8 activations.
        options: those of transformers' `from_pretrained`, such as `device_map` and `dtype`.
    """
    choices = RagtileConfig(
        format, method=method, include=include, exclude=exclude, activation_format=activation_format
    )
    return load_model(name, choices, options)
