"""A checkpoint's weights, each with its scales, under the names of the unquantized model."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.readers import refusals, stacks
from ragtile._checkpoints.readers.batches import Batches
from ragtile._checkpoints.readers.common import dtype_of, layer_of
from ragtile._checkpoints.readers.markers import Marker
from ragtile._checkpoints.readers.parts import GLOBAL_SCALES, IntegerParts
from ragtile._tensor.formats import with_aligned_rows
from ragtile._tensor.quantized import Quantized, global_scale_column
from ragtile._tensor.stacking import as_stack, stack_of

Weight = Tensor | Quantized
Headers = Mapping[str, Weight]
_CPU = torch.device("cpu")


class Contents:
    """Made from headers and small tensors, so what cannot be read is refused before any work.

    It does not change once it is made, so several threads may call `read`.

    Args:
        strict: if false, weights that cannot be read are left out, until `check` is called.

    Attributes:
        headers: every weight on the meta device, in order of name.
        parts: for each weight, the stored tensors that hold it, with the largest first.
        left_out: the stored tensors of the layers that cannot be read.
    """

    def __init__(self, checkpoint: Checkpoint, *, strict: bool = True) -> None:
        self.checkpoint = checkpoint
        self.parts: dict[str, list[str]] = {}
        self._errors: dict[str, str] = {}
        marker = Marker(checkpoint)
        headers: dict[str, Weight] = {**self._quantized_headers(marker)}
        for name in self._untaken(marker):
            self._check_plain(name, marker, headers)
        if strict:
            self.check(lambda names: names)

        for name in self._errors.keys() & headers.keys():
            del headers[name], self.parts[name]
        layers, self.left_out = set(map(layer_of, self._errors)), []
        for name in self._untaken(marker):
            if layer_of(refusals.weight_beside(checkpoint, name)) in layers:
                self.left_out.append(name)
            else:
                headers[name], self.parts[name] = checkpoint.header(name), [name]
        self.headers = dict(sorted(headers.items()))

    def check(self, used: Callable[[Collection[str]], Iterable[str]]) -> None:
        """Raises if a weight that cannot be read is among those that `used` picks."""
        for name in used(self._errors):
            raise ValueError(self._errors[name])

    def _refuse(self, name: str, error: str) -> None:
        """The first error is kept, because it is the more exact."""
        self._errors.setdefault(name, error)

    def _untaken(self, marker: Marker) -> list[str]:
        taken = {part for parts in self.parts.values() for part in parts}
        return [n for n in self.checkpoint.tensors if n not in taken and not marker.is_part(n)]

    def _quantized_headers(self, marker: Marker) -> dict[str, Quantized]:
        checkpoint, path, headers = self.checkpoint, self.checkpoint.path, {}
        weights = marker.weights()
        for name in weights:
            if refusal := marker.refusal(name):
                self._refuse(name, f"{path} {refusal}")
        known = {
            part
            for parts in weights.values()
            for part in (parts if isinstance(parts, IntegerParts) else [parts.scale])
        }
        others = [name for name in checkpoint.tensors if name not in known]
        for name, refusal in refusals.foreign(checkpoint, others).items():
            self._refuse(name, f"{path} {refusal}")
        self._batches = Batches(checkpoint, marker, weights)
        self._layers = stacks.split_stacks(weights, marker.settings)
        in_stacks = {layer for layers in self._layers.values() for layer in layers}
        for name in (*(name for name in weights if name not in in_stacks), *self._layers):
            if name in self._errors:
                continue
            try:
                headers[name] = self._add(name)
            except KeyError as missing:
                self._refuse(name, f"{path} lacks {missing}, a part of the quantized {name}")
            except (TypeError, ValueError) as error:
                self._refuse(name, f"{name} in {path} cannot be read: {error}")
        return headers

    def _add(self, name: str) -> Quantized:
        headers, taken = {}, []
        for layer in self._layers.get(name, [name]):
            headers[layer], parts = self._batches.describe(layer)
            taken += parts
        header = stacks.joined_header(headers) if name in self._layers else headers[name]
        self.parts[name] = sorted(taken, key=lambda part: -self.checkpoint.tensors[part].size)
        return header

    def _check_plain(self, name: str, marker: Marker, quantized: Collection[str]) -> None:
        """No part of a quantized weight may pass for a plain tensor."""
        path = self.checkpoint.path
        if name in quantized:
            self._refuse(name, f"{path} has {name} both quantized and not")
        elif marker.needs_scale(name):
            refusal = marker.refusal(name) or f"lacks a scale of the quantized {name}"
            self._refuse(name, f"{path} {refusal}")
        elif weight := refusals.owner_of(self.checkpoint, name, quantized):
            kind = ", which is stored as INT8" * (dtype_of(self.checkpoint, weight) == "I8")
            cause = "no marker says how to read it"
            if marker.covers(weight):
                cause = "its other parts are missing or have no use for this one"
            part = f"{name} in {path} is a part of the quantized {weight}"
            self._refuse(weight, f"{part}{kind}, but {cause}")

    def global_scale_ids(self, names: Sequence[str]) -> Tensor:
        """NVFP4 weights' global scales themselves. Only that part is read."""

        def take(parts: Sequence[str]) -> Tensor:
            if parts[0].endswith(GLOBAL_SCALES):
                return self.checkpoint.read_stack(parts)
            header = self.checkpoint.header(parts[0])
            return header.new_empty((), device=_CPU).expand(len(parts), *header.shape)

        def matrices(name: str) -> Sequence[str]:
            layers = self._layers.get(name)
            return layers[:: stacks.layers_per_expert(layers)] if layers else [name]

        batches = self._batches.read([each for name in names for each in matrices(name)], take)
        return torch.cat([global_scale_column(batch)[..., 0, 0].flatten() for batch in batches])

    def _stack_of(self, names: Sequence[str], device: torch.device) -> Quantized:
        """A GPU copies each batch while the next is read."""
        batches = self._batches.read(names, partial(self.checkpoint.read_stack, bound_for=device))
        return stack_of(batches, self._batches.describe(names[0])[0], len(names), device)

    def read_stack(self, names: Sequence[str], device: torch.device) -> Quantized:
        if len(names) == 1:
            return as_stack(self._read_quantized(names[0], device)).to(device)
        if self._layers.keys().isdisjoint(names):
            return self._stack_of(names, device)
        each = (self._read_quantized(name, device) for name in names)
        return stack_of(each, cast(Quantized, self.headers[names[0]]), len(names), device)

    def _read_quantized(self, name: str, device: torch.device) -> Quantized:
        """A stack that was split is joined on the device. Any other weight is on the CPU."""
        if layers := self._layers.get(name):
            return stacks.joined(layers, self._stack_of(layers, device))
        return self._batches.read_alone(name)

    def read(self, name: str) -> Weight:
        if not isinstance(self.headers.get(name), Quantized):
            return self.checkpoint.read(name)
        weight = self._read_quantized(name, _CPU)
        # Aligning the rows once here spares a GEMM from copying them on every call.
        weight.data = with_aligned_rows(weight.data)
        return weight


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
    contents = Contents(Checkpoint(path, allow_adapter=True))
    if target.type == "meta":  # Headers that are shared would look like tied weights.
        own: dict[str, Weight] = tree_map(lambda part: part.new_empty(part.shape), contents.headers)
        return own
    return {name: contents.read(name).to(target) for name in contents.headers}
