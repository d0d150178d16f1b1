"""Stores a stack of experts as layers, one for each expert, and reads those as the stack again.

vLLM, SGLang and transformers apply scales to such layers, and to few kinds of stacks. The marker
lists the stacks that were split, so a weight keeps the name that it has in the unquantized model.
"""

import re
from functools import partial

from torch import Tensor

from ragtile._checkpoints.files.layout import Json, as_object
from ragtile._checkpoints.readers.common import Reader, Take
from ragtile._tensor.formats import FORMATS
from ragtile._tensor.quantized import Quantized, is_per_tensor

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


def _parts_with_rows(q: Quantized) -> dict[str, Tensor]:
    return {name: part for name, part in q._parts().items() if name != "global_scale"}


def _kind(q: Quantized) -> tuple[object, ...]:
    return q.shape, q.format, *(part.dtype for part in q._parts().values())


def _joined(readers: dict[str, Reader], layers: list[list[str]], take: Take) -> Quantized:
    stack = None
    for expert, names in enumerate(layers):
        for number, name in enumerate(names):
            layer = readers[name](take)
            if stack is None:
                first, stack = layer, _empty_stack(layer, len(layers), len(names))
            if _kind(layer) != _kind(first):
                raise ValueError(f"{name} is {layer}, but {layers[0][0]} is {first}")
            for part, rows in _parts_with_rows(layer).items():
                getattr(stack, part)[expert].chunk(len(names))[number].copy_(rows)
            if stack.global_scale is None or layer.global_scale is None or layer.data.is_meta:
                continue
            if number and stack.global_scale[expert] != layer.global_scale:
                raise ValueError(f"{name} and {names[0]} have different global scales")
            stack.global_scale[expert] = layer.global_scale
    assert stack is not None
    return stack


def _empty_stack(layer: Quantized, experts: int, layers: int) -> Quantized:
    parts = {
        name: part.new_empty(experts, layers * len(part), part.shape[1])
        for name, part in _parts_with_rows(layer).items()
    }
    if layer.global_scale is not None:
        parts["global_scale"] = layer.global_scale.new_empty(experts, device=layer.device)
    return layer._with_parts(**parts)


def rejoined(readers: dict[str, Reader], marker: Json) -> dict[str, Reader]:
    """The same readers, but with one for each split stack in place of those of its layers."""
    found = dict(readers)
    for name, usual in as_object(marker.get(KEY, {}), KEY).items():
        if not isinstance(usual, str) or usual_name(name) != usual:
            raise ValueError(f"{KEY} gives {name} the name {usual!r}, which is not its own")
        layers: list[list[str]] = []
        while (names := layers_of(usual, len(layers)))[0] in readers:
            layers.append(names)
            for layer in names:
                found.pop(layer, None)
        if layers:  # One shard of several may hold none of it.
            found[name] = partial(_joined, readers, layers)
    return found
