"""transformers models on ragtile."""

import os
from collections.abc import Mapping, Sequence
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
    formats: Mapping[str, str] | None = None,
    method: str = "nearest",
    symmetric: bool = True,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    activation_format: str | None = None,
    expert_cache: int | str | None = None,
    **options: Any,
) -> Any:
    """A transformers model whose quantized weights stay so and run on ragtile.

    `name` is a folder or a name on the Hugging Face hub. The next seven arguments are as in
    `checkpoints.Options`, and `options` are transformers' own, such as `device_map` and `dtype`.
    With `expert_cache`, a size such as `"24GiB"`, the experts stay in host memory behind an
    `ExpertCache` of that size, which becomes the model's attribute of that name.
    """
    choices = RagtileConfig(
        format,
        formats=formats,
        method=method,
        symmetric=symmetric,
        include=include,
        exclude=exclude,
        activation_format=activation_format,
        expert_cache=expert_cache,
    )
    return load_model(name, choices, options)
