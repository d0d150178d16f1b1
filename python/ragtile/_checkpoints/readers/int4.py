"""Makes a `Quantized` of a weight's packed INT4 tensors, once it has checked that they agree."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.readers.common import REQUANTIZE, WHOLE_ROW, Groups, Take
from ragtile._checkpoints.readers.packings import (
    PER_WORD,
    Int4Packing,
    unpack_int4_codes,
    unpack_int4_zero_points,
)
from ragtile._checkpoints.readers.parts import IntegerParts
from ragtile._tensor.checks import FLOATS, check_tensor
from ragtile._tensor.formats import SYMMETRIC_ZERO, ceil_div
from ragtile._tensor.quantized import Quantized
from ragtile._tensor.rearrange import empty

_LARGEST_GROUP = 128


def _check(name: str, tensor: Tensor, shape: Sequence[int], layer: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but INT4 of shape {list(layer)} needs "
            f"{list(shape)}; the file is damaged, or has other bits than its marker says"
        )


def _row_major(part: Tensor) -> Tensor:
    """`contiguous` would leave a lone column its stride."""
    return part.clone(memory_format=torch.contiguous_format)


def can_stack(checkpoint: Checkpoint, parts: IntegerParts) -> bool:
    """Whether it is a matrix whose parts would mean the same in a stack of such layers."""
    stored = (checkpoint.tensors.get(part) for part in (parts.data, parts.scale, parts.zero_points))
    return all(len(part.shape) == 2 and part.shape != (1, 1) for part in stored if part)


@dataclass(frozen=True)
class Reader:
    """`own` are the groups that the marker gives this weight, and `others` all that it has.

    Those are tried next, because it may know a layer by its name in the model, not as it is stored.
    """

    checkpoint: Checkpoint
    parts: IntegerParts
    packing: Int4Packing
    own: Sequence[Groups]
    others: Sequence[Groups]

    def __call__(self, take: Take) -> Quantized:
        words, scales = take(self.parts.data), take(self.parts.scale)
        check_tensor(self.parts.data, words, (torch.int32,))
        check_tensor(self.parts.scale, scales, FLOATS)
        if words.dim() < 2 or not words.numel():
            raise ValueError(f"it has shape {list(words.shape)}, so it is not a matrix or a stack")
        if self.packing != "compressed-tensors":
            scales = torch.atleast_2d(scales).mT
        elif scales.numel() == 1:
            scales = scales.reshape(()).expand(*words.shape[:-1], 1)
        index = self._values(take, self.parts.g_idx)
        shape = self._shape(take, words, scales, index)
        groups = self._groups(shape, scales)
        self._check_order(index, groups, shape[-1])
        zeros = self._zero_points(take, groups, scales, shape)

        size = _LARGEST_GROUP if groups.size == WHOLE_ROW else math.gcd(groups.size, _LARGEST_GROUP)
        format = f"int4_g{size}"
        if words.is_meta:
            return empty(shape, format, "meta", scale_dtype=scales.dtype, symmetric=zeros is None)
        if size != groups.size:
            stored = groups.of(torch.arange(0, shape[-1], size, device="cpu"))
            scales, zeros = scales[..., stored], None if zeros is None else zeros[..., stored]
        scales, zeros = _row_major(scales), None if zeros is None else _row_major(zeros)
        data = unpack_int4_codes(words, self.packing)[..., : shape[-2], : ceil_div(shape[-1], 2)]
        return Quantized(data, scales, format, zero_points=zeros, shape=shape)

    def digest(self) -> bytes:
        """Among matrices that are stored alike, those with one digest have one header."""
        parts, tensors = self.parts, self.checkpoint.tensors
        small = (name for name in (parts.g_idx, parts.shape, parts.zero_points) if name in tensors)
        values = self.checkpoint.read_bytes(small)
        if (zeros := values.get(parts.zero_points)) and self._has_full_words():
            # Of zero points that are not all the same, nothing else counts.
            values[parts.zero_points] = zeros if zeros[4:] == zeros[:-4] else bytearray()
        return hashlib.sha256(b"".join(values.values())).digest()

    def _has_full_words(self) -> bool:
        scales, zeros = map(self.checkpoint.tensors.get, (self.parts.scale, self.parts.zero_points))
        axis = 0 if self.packing == "compressed-tensors" else -1
        return bool(
            scales and zeros and zeros.dtype == "I32" and scales.shape[axis] % PER_WORD == 0
        )

    def _values(self, take: Take, part: str) -> Tensor | None:
        """The small parts decide what the weight is, so they are read even for its header."""
        if part not in self.checkpoint.tensors:
            return None
        tensor = take(part)
        return self.checkpoint.read(part) if tensor.is_meta else tensor

    def _shape(
        self, take: Take, words: Tensor, scales: Tensor, index: Tensor | None
    ) -> tuple[int, ...]:
        """`[..., N, K]`. The last word of a row or a column may not be full."""
        *leading, height, width = words.shape
        if self.packing == "compressed-tensors":
            rows, columns = height, width * PER_WORD
            if (stated := self._values(take, self.parts.shape)) is not None:
                if stated.numel() < 2:
                    raise ValueError(f"{self.parts.shape} is {stated.tolist()}, which is no shape")
                columns = int(stated.flatten()[-1])
                rows = int(stated[-2]) if stated.dim() == 1 else rows
            packed = rows, ceil_div(columns, PER_WORD)
        elif self.packing == "awq":
            rows, columns = scales.shape[-2], height
            packed = columns, ceil_div(rows, PER_WORD)
        else:
            rows = scales.shape[-2]
            columns = height * PER_WORD if index is None else torch.atleast_1d(index).shape[-1]
            packed = ceil_div(columns, PER_WORD), rows
        _check(self.parts.data, words, (*leading, *packed), shape := (*leading, rows, columns))
        return shape

    def _groups(self, shape: Sequence[int], scales: Tensor) -> Groups:
        def fitting(choices: Sequence[Groups]) -> list[Groups]:
            return [g for g in choices if scales.shape == (*shape[:-1], g.number(shape[-1]))]

        if not self.others:
            raise ValueError("it holds packed integers, but its marker has no scheme for INT4")
        fits = fitting(self.own) or fitting(self.others)
        if len({own.size for own in fits}) != 1:
            sizes = " or ".join(sorted({str(own.size) for own in self.own or self.others}))
            stored = self.checkpoint.tensors[self.parts.scale].shape
            raise ValueError(
                f"{self.parts.scale} has shape {list(stored)}, which does not settle the groups of "
                f"INT4 of shape {list(shape)} where the marker's group_size is {sizes}; the file "
                "is damaged, or the marker is wrong"
            )
        return max(fits, key=lambda own: own.is_symmetric)  # Its tensors then decide.

    def _check_order(self, index: Tensor | None, groups: Groups, columns: int) -> None:
        # compressed-tensors fills an index that it does not use with -1.
        if index is None or bool((index == -1).all()):
            if groups.has_index and self.packing != "awq" and groups.number(columns) > 1:
                raise KeyError(self.parts.g_idx)
            return
        usual = groups.of(torch.arange(columns, device="cpu"))
        fits = index.shape[-1:] == usual.shape
        if fits and bool(((index == usual).all(-1) | (index == -1).all(-1)).all()):
            return
        if bool((index.flatten().diff() < 0).any()):
            raise ValueError(
                f"{self.parts.g_idx} reorders its columns (act-order); use a version made with "
                f"desc_act false or actorder 'weight', or {REQUANTIZE}"
            )
        raise ValueError(f"{self.parts.g_idx} does not fit the marker's group_size, {groups.size}")

    def _zero_points(
        self, take: Take, groups: Groups, scales: Tensor, shape: Sequence[int]
    ) -> Tensor | None:
        """In the shape of `scales`, or None for a symmetric weight."""
        # The other writers store them even for a symmetric weight.
        name, is_optional = self.parts.zero_points, self.packing == "compressed-tensors"
        if (stored := self._values(take, name)) is None:
            if is_optional and groups.is_symmetric:
                return None
            raise KeyError(name)
        zeros = self._unpacked(stored, scales, shape)
        least, most = map(int, zeros.aminmax())
        if least == most != SYMMETRIC_ZERO and groups.is_symmetric:
            raise ValueError(
                f"its marker says that it is symmetric, but all of {name} decode to {least} and "
                f"not {SYMMETRIC_ZERO}; correct the marker's checkpoint_format or packing_format"
            )
        is_wanted = is_optional and not groups.is_symmetric
        return None if least == most == SYMMETRIC_ZERO and not is_wanted else zeros

    def _unpacked(self, stored: Tensor, scales: Tensor, shape: Sequence[int]) -> Tensor:
        name, (*leading, rows, count) = self.parts.zero_points, scales.shape
        if self.packing == "compressed-tensors" and stored.dtype == torch.int8:
            # It did not always pack them, and does not pack one for a whole matrix.
            stored = stored.reshape(()).expand(scales.shape) if stored.numel() == 1 else stored
            _check(name, stored, scales.shape, shape)
            if bool(((stored < -8) | (stored > 7)).any()):
                raise ValueError(f"{name} has values that do not fit in 4 bits")
            return (stored + SYMMETRIC_ZERO).byte()
        check_tensor(name, stored, (torch.int32,))
        words = ceil_div(rows, PER_WORD)
        packed = (words, count) if self.packing == "compressed-tensors" else (count, words)
        _check(name, stored, (*leading, *packed), shape)
        return unpack_int4_zero_points(stored, self.packing)[..., :rows, :]
