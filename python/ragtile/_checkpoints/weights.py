"""Quantizes a checkpoint's weights a few rows at a time, and measures what that loses."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ragtile._checkpoints.files import Checkpoint
from ragtile._formats import FORMATS, round_up
from ragtile._quantize import dequantize, quantize
from ragtile._quantized import Quantized

_PIECE_ELEMENTS = 1 << 19
_NVFP4_MAX = 6 * 448
# Servers multiply by each of these sets as one matrix, with one global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_FIRST_OF_SET = {member: members[0] for members in _FUSED for member in members}


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def check_finite(name: str, values: Tensor) -> None:
    if values.numel() and not all(map(math.isfinite, values.aminmax())):
        raise ValueError(f"{name} holds a NaN or an infinity")


class WeightQuantizer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        names: Collection[str],
        format: str,
        layout: dict[str, str],
        device: torch.device,
    ) -> None:
        self._checkpoint = checkpoint
        self._format = format
        self._layout = layout
        self._device = device
        self._global_scales: dict[str, Tensor] = {}
        self._fused_sets = defaultdict(list)
        for name in names:
            self._fused_sets[self._set_of(name)].append(name)

    def _set_of(self, name: str) -> object:
        parent, _, member = name.removesuffix(".weight").rpartition(".")
        return parent, _FIRST_OF_SET.get(member, member), self._checkpoint.tensors[name].shape[:-2]

    def _pieces(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Whole matrices of a stack, or a multiple of 128 rows, so that no block is split.

        Each piece comes with its first row. Callers fill preallocated tensors, because small
        results kept between pieces would fragment the heap to several times the weight's size.
        """
        shape = self._checkpoint.tensors[name].shape
        length = max(_PIECE_ELEMENTS // math.prod(shape[1:]), 1)
        if len(shape) == 2:
            length = round_up(length, 128)
        for number, piece in enumerate(self._checkpoint.read_pieces(name, length)):
            on_device = piece.to(self._device)
            check_finite(name, on_device)
            yield number * length, on_device

    def _amax(self, name: str) -> Tensor:
        """The largest magnitude in each matrix."""
        row_amax = torch.empty(self._checkpoint.tensors[name].shape[:-1], dtype=torch.float32)
        for start, piece in self._pieces(name):
            row_amax[start : start + len(piece)] = piece.abs().amax(-1)
        return row_amax.amax(-1)

    def _global_scale(self, name: str) -> Tensor:
        if name not in self._global_scales:
            members = self._fused_sets[self._set_of(name)]
            amax = torch.stack([self._amax(member) for member in members]).amax(0)
            # A subnormal scale would have no finite reciprocal to store.
            scale = (amax / _NVFP4_MAX).clamp(min=torch.finfo(torch.float32).tiny)
            self._global_scales |= dict.fromkeys(members, scale.where(amax > 0, 1))
        return self._global_scales.pop(name)

    def empty(self, name: str) -> Quantized:
        """Takes no memory until it is filled."""
        spec, shape = FORMATS[self._format], self._checkpoint.tensors[name].shape
        swizzled = self._layout.get("scale_layout") == "swizzled"
        global_scale = torch.empty(shape[:-2], dtype=torch.float32)
        return Quantized(
            torch.empty(spec.data_shape(shape), dtype=spec.data_dtype),
            torch.empty(spec.scale_shape(shape, swizzled), dtype=spec.scale_dtype),
            self._format,
            global_scale=global_scale if spec.has_global_scale else None,
            shape=shape,
            **self._layout,
        )

    def __call__(self, name: str) -> tuple[Quantized, float]:
        """The weight, on the CPU, and its error as a share of its norm."""
        weight = self.empty(name)
        if weight.global_scale is not None:
            weight.global_scale.copy_(self._global_scale(name))
        scale_rows, norm, error = 0, 0.0, 0.0
        for start, piece in self._pieces(name):
            rows = slice(start, start + len(piece))
            if (scale := weight.global_scale) is not None:
                scale = (scale[rows] if scale.dim() else scale).to(self._device)
            q = quantize(piece, self._format, global_scale=scale, pow2_scales=False, **self._layout)
            weight.data[rows] = q.data
            weight.scales[scale_rows : scale_rows + len(q.scales)] = q.scales
            scale_rows += len(q.scales)
            norm = math.hypot(norm, _norm(piece))
            error = math.hypot(error, _norm(dequantize(q, torch.float32).sub_(piece)))
        if not math.isfinite(error):
            raise ValueError(f"{name} holds a value that {self._format} rounds to infinity")
        return weight, error / norm if norm else 0.0
