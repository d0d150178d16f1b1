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

_PIECE_ELEMENTS = 1 << 20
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

    def _pieces(self, name: str) -> Iterator[Tensor]:
        """Whole matrices of a stack, or rows by the 128, so that the pieces' scales join up."""
        shape = self._checkpoint.tensors[name].shape
        length = max(_PIECE_ELEMENTS // math.prod(shape[1:]), 1)
        if len(shape) == 2:
            length = round_up(length, 128)
        for piece in self._checkpoint.read_pieces(name, length):
            on_device = piece.to(self._device)
            check_finite(name, on_device)
            yield on_device

    def _largest(self, name: str) -> Tensor:
        """The largest magnitude in each matrix."""
        maxima = [piece.abs().amax((-2, -1)).float().cpu() for piece in self._pieces(name)]
        return torch.cat(maxima) if maxima[0].dim() else torch.stack(maxima).amax()

    def _global_scale(self, name: str) -> Tensor:
        if name not in self._global_scales:
            members = self._fused_sets[self._set_of(name)]
            largest = torch.stack([self._largest(member) for member in members]).amax(0)
            # A subnormal scale would have no finite reciprocal to store.
            scale = (largest / _NVFP4_MAX).clamp(min=torch.finfo(torch.float32).tiny)
            self._global_scales |= dict.fromkeys(members, scale.where(largest > 0, 1))
        return self._global_scales.pop(name).clone()

    def __call__(self, name: str) -> tuple[Quantized, float]:
        """The weight, contiguous and on the CPU, and its error as a share of its norm."""
        spec, shape = FORMATS[self._format], self._checkpoint.tensors[name].shape
        global_scale = self._global_scale(name) if self._format == "nvfp4" else None
        data = torch.empty(spec.data_shape(shape), dtype=spec.data_dtype)
        scales, start, norm, error = [], 0, 0.0, 0.0
        for piece in self._pieces(name):
            rows = slice(start, start := start + len(piece))
            given = None
            if global_scale is not None:
                given = (global_scale[rows] if len(shape) == 3 else global_scale).to(self._device)
            q = quantize(piece, self._format, global_scale=given, pow2_scales=False, **self._layout)
            data[rows] = q.data
            scales.append(q.scales.cpu())
            norm = math.hypot(norm, _norm(piece))
            error = math.hypot(error, _norm(dequantize(q, torch.float32).sub_(piece)))
        if not math.isfinite(error):
            raise ValueError(f"{name} holds a value that {self._format} rounds to infinity")
        weight = Quantized(
            data,
            torch.cat(scales),
            self._format,
            global_scale=global_scale,
            shape=shape,
            **self._layout,
        )
        return weight, error / norm if norm else 0.0


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))
