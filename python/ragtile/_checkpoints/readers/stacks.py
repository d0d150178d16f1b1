"""Stores a stack of experts as layers, one for each expert, and reads those as the stack again.

vLLM, SGLang and transformers apply scales to such layers, and to few kinds of stacks. The marker
lists the stacks that were split, so a weight keeps the name that it has in the unquantized model.
"""

import itertools
import re
from collections.abc import Container, Mapping, Sequence
from functools import partial

from torch import Tensor

from ragtile._checkpoints.files.layout import Json, as_object
from ragtile._tensor.formats import FORMATS
from ragtile._tensor.quantized import Quantized, is_per_tensor
from ragtile._tensor.stacking import empty_stack, layout_of

# In the marker: for each stack that was split, its `usual_name`.
KEY = "split_stacks"
_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_GRANITE = re.compile(r"(?<=\.block_sparse_moe\.)(input|output)_linear\.weight$")
_FOR_GRANITE = {"input": "experts.gate_up_proj", "output": "experts.down_proj"}


def usual_name(name: str) -> str | None:
    """A stack's name as `<parent>.experts.gate_up_proj` or `<parent>.experts.down_proj`."""
    name = _GRANITE.sub(lambda found: _FOR_GRANITE[found[1]], name)
    return name if name.endswith(tuple(f".experts.{stack}" for stack in _LAYERS)) else None


def layers_of(usual: str, expert: int) -> list[str]:
    """The weights that one expert's matrix becomes, in the order of its rows."""
    experts, _, stack = usual.rpartition(".")
    return [f"{experts}.{expert}.{layer}.weight" for layer in _LAYERS[stack]]


def _rows_of(matrix: Tensor | Quantized, start: int, count: int) -> Tensor | Quantized:
    rows = slice(start, start + count)
    if isinstance(matrix, Tensor):
        return matrix[rows].contiguous()
    height = FORMATS[matrix.format].block_rows
    blocks = slice(None) if is_per_tensor(matrix) else slice(start // height, rows.stop // height)
    parts = matrix._matrices()
    taken = {name: part[rows] if len(part) > 1 else part for name, part in parts.items()}
    taken |= {"data": taken["data"].contiguous(), "scales": parts["scales"][blocks]}
    return matrix._with_matrices(taken)


def split(usual: str, stack: Tensor | Quantized) -> dict[str, Tensor | Quantized]:
    """`stack` is `[E, N, K]`, and each of its layers is whole blocks of rows."""
    count = stack.shape[1] // len(layers_of(usual, 0))
    return {
        layer: _rows_of(stack[expert], number * count, count)
        for expert in range(stack.shape[0])
        for number, layer in enumerate(layers_of(usual, expert))
    }


def split_header(usual: str, stack: Tensor | Quantized) -> dict[str, Tensor | Quantized]:
    """`split` on the meta device, where one expert's layers can stand for every expert's."""
    first = split(usual, stack[:1]).values()
    each = (zip(layers_of(usual, expert), first, strict=True) for expert in range(stack.shape[0]))
    return dict(itertools.chain.from_iterable(each))


def split_stacks(weights: Container[str], marker: Json) -> dict[str, list[str]]:
    """For each stack that was split, the layers that it must have, in the order of its rows."""
    found: dict[str, list[str]] = {}
    for name, usual in as_object(marker.get(KEY, {}), KEY).items():
        if not isinstance(usual, str) or usual_name(name) != usual:
            raise ValueError(f"{KEY} gives {name} the name {usual!r}, which is not its own")
        # One shard of several may hold none of it.
        for layers in map(partial(layers_of, usual), itertools.count()):
            if layers[0] not in weights:
                break
            found.setdefault(name, []).extend(layers)
    return found


def layers_per_expert(layers: Sequence[str]) -> int:
    return next(len(own) for own in _LAYERS.values() if layers[0].endswith(f".{own[0]}.weight"))


def _in_words(q: Quantized) -> str:
    parts = (f"{name} {part.dtype} {list(part.shape)}" for name, part in q._parts().items())
    return f"{q.format} with {', '.join(parts)}"


def joined_header(headers: Mapping[str, Quantized]) -> Quantized:
    """Given those of a split stack's layers."""
    layers, first = list(headers), next(iter(headers.values()))
    if len(first.shape) != 2:
        raise ValueError(f"{layers[0]} is {first}, which is not a matrix")
    for name, header in headers.items():
        if header is not first and layout_of(header) != layout_of(first):
            raise ValueError(
                f"{name} is {_in_words(header)}, but {layers[0]} is {_in_words(first)}"
            )
    return joined(layers, empty_stack(first, len(layers), "meta"))


def joined(layers: Sequence[str], matrices: Quantized) -> Quantized:
    """Undoes `split`, given a matrix for each layer."""
    count = layers_per_expert(layers)
    parts = {
        name: part.unflatten(0, (-1, count)).flatten(1, 2)
        for name, part in matrices._matrices().items()
    }
    if (scales := parts.get("global_scale")) is not None:
        parts["global_scale"] = shared = scales[:, :1].contiguous()
        if not scales.is_meta and (unlike := (scales[:, 1:] != shared).nonzero()).numel():
            start = int(unlike[0, 0]) * count
            names = " and ".join(layers[start : start + count])
            raise ValueError(f"the global scales of {names} differ")
    return matrices._with_matrices(parts)
