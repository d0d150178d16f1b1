"""Reads the matrices that are stored alike in batches, since a model has thousands of them."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

from torch import Tensor

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.readers import int4
from ragtile._checkpoints.readers.markers import Marker
from ragtile._checkpoints.readers.parts import IntegerParts, Parts
from ragtile._tensor.quantized import Quantized

# Gives stored tensors of one shape and type, along a new first dimension.
TakeStack = Callable[[Sequence[str]], Tensor]
_BATCH_BYTES = 1 << 24


class Batches:
    """A weight's reader is given the parts of all its batch, as if they were one stack's."""

    def __init__(
        self, checkpoint: Checkpoint, marker: Marker, weights: Mapping[str, Parts | IntegerParts]
    ) -> None:
        self._checkpoint, self._weights = checkpoint, weights
        self._readers = {name: marker.reader(name, parts) for name, parts in weights.items()}
        self._kinds = {name: marker.kind(name, parts) for name, parts in weights.items()}
        self._described: dict[Hashable, tuple[Quantized, str, list[str]]] = {}

    def _counterpart(self, name: str, sibling: str, part: str) -> str:
        """The tensor that is to this weight what `part` is to `sibling`."""
        if name == sibling:
            return part
        return str(self._weights[name][self._weights[sibling].index(part)])

    def describe(self, name: str) -> tuple[Quantized, list[str]]:
        """The weight on the meta device, which others may share, and the tensors that hold it."""
        reader, key = self._readers[name], self._kinds[name]
        if key is None:
            key = name
        elif isinstance(reader, int4.Reader):  # It checks the values of the small parts too.
            key = key, reader.digest()
        if key not in self._described:
            taken = []

            def take(part: str) -> Tensor:
                taken.append(part)
                return self._checkpoint.header(part)

            self._described[key] = reader(take), name, taken
        header, sibling, parts = self._described[key]
        return header, [self._counterpart(name, sibling, part) for part in parts]

    def read_alone(self, name: str) -> Quantized:
        return self._readers[name](self._checkpoint.read)

    def read(self, names: Sequence[str], take: TakeStack) -> Iterator[Quantized]:
        """A stack for each batch, in order. The weights' headers must have one layout."""

        def take_for(batch: Sequence[str], part: str) -> Tensor:
            stack = take([self._counterpart(name, batch[0], part) for name in batch])
            return stack if len(batch) > 1 else stack[0]

        for kind, (*alike,) in groupby(names, self._kinds.get):
            header, _ = self.describe(alike[0])
            count = math.ceil(_BATCH_BYTES / max(header.nbytes, 1)) if kind else 1
            for start in range(0, len(alike), count):
                batch = alike[start : start + count]
                yield self._readers[batch[0]](partial(take_for, batch))
