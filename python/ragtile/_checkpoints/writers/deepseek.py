"""Block FP8 in DeepSeek's convention."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from ragtile._checkpoints.files.layout import Json
from ragtile._checkpoints.readers.scales import SQUARE_BLOCK as BLOCK
from ragtile._checkpoints.writers.common import Layers, Shapes, Tensors
from ragtile._tensor.formats import ceil_div
from ragtile._tensor.quantized import Quantized

NAME = "DeepSeek"


def obstacles(shapes: Shapes, format: str) -> dict[str, str]:
    return {}


def is_whole(shape: Sequence[int]) -> bool:
    return not any(shape[dim] % BLOCK[dim] for dim in (-2, -1))


def evenly_divided(shape: Sequence[int]) -> list[int]:
    """The dimensions that end in a partial block, and that transformers cuts into equal ones.

    It infers a block's size from the number of scales, so it is right only if those are equal.
    """
    sizes = {dim: (shape[dim], ceil_div(shape[dim], BLOCK[dim])) for dim in (-2, -1)}
    return [d for d, (size, n) in sizes.items() if n > 1 and size % BLOCK[d] and not size % n]


def pack(name: str, weight: Quantized) -> Tensors:
    return {name: weight.data, f"{name}_scale_inv": weight.scales}


def _expert_modules(layers: Iterable[str]) -> set[str]:
    return {match[0] for layer in layers if (match := re.match(r".*\.experts(?=\.|$)", layer))}


def _begins_any(start: str, sorted_names: Sequence[str]) -> bool:
    index = bisect_left(sorted_names, start)
    return index < len(sorted_names) and sorted_names[index].startswith(start)


def marker(layers: Layers) -> Json:
    # transformers converts a layer's experts as one module, so that needs an entry of its own.
    kept = {*layers.kept, *(_expert_modules(layers.kept) - _expert_modules(layers.quantized))}
    forwards, backwards = sorted(layers.quantized), sorted(name[::-1] for name in layers.quantized)

    def exactly(layer: str) -> str:
        """transformers matches either end of a name: `mlp.gate` would cover `mlp.gate_proj`."""
        overlaps = _begins_any(layer, forwards) or _begins_any(layer[::-1], backwards)
        return f"{layer}$" if overlaps else layer

    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(BLOCK),
        "modules_to_not_convert": [exactly(layer) for layer in sorted(kept)],
    }
