"""The model that is to be quantized, as plain tensors."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.layout import Json
from ragtile._checkpoints.readers import markers
from ragtile._checkpoints.readers.contents import Contents, Weight
from ragtile._checkpoints.writers.common import is_four_bit
from ragtile._functional.quantize import dequantize
from ragtile._tensor.checks import FLOATS
from ragtile._tensor.quantized import Quantized

_ACTIVATION_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".output_scale"),
    "activation_scale",
)
_CACHE_SCALE = re.compile(r"\.(([qkv]|kv|prob)_scale|[qkv]_proj\.output_scale|prob_output_scale)$")
# compressed-tensors' description of an FP8 cache. Servers need every one of these keys.
_FP8_CACHE = {
    "type": "float",
    "num_bits": 8,
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
}


def is_cache_scale(name: str) -> bool:
    """These were calibrated for an FP8 KV cache. Without them, servers take 1."""
    return bool(_CACHE_SCALE.search(name))


def is_activation_scale(name: str) -> bool:
    """Calibration leaves these in a checkpoint. ragtile finds activations' scales as it runs."""
    return name.endswith(_ACTIVATION_SCALES) and not is_cache_scale(name)


def cache_scheme(checkpoint: Checkpoint) -> Json | None:
    """How the checkpoint's KV cache is to be quantized, in compressed-tensors' words."""
    marker = markers.quantization_config(checkpoint) or {}
    if isinstance(scheme := marker.get("kv_cache_scheme"), dict):
        return _FP8_CACHE | scheme
    is_fp8 = scheme in ("static", "FP8") or marker.get("kv_cache_quant_algo") == "FP8"
    return dict(_FP8_CACHE) if is_fp8 else None


def _format_of(header: Weight) -> str | None:
    """None for a tensor that is not quantized. Diffusion models are often cast to FP8."""
    if isinstance(header, Quantized):
        return header.format
    is_cast = header.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    return "FP8 with no scale" if is_cast else None


def decoded(weight: Weight, dtype: torch.dtype | None) -> Tensor:
    """A plain tensor stays as it is."""
    if isinstance(weight, Tensor):
        return weight
    return dequantize(weight, dtype if dtype in FLOATS else torch.float32)


class Source:
    """Weights that are stored in FP8 are decoded as they are read.

    Attributes:
        headers: every tensor on the meta device.
    """

    def __init__(self, contents: Contents, format: str) -> None:
        self.contents = contents
        self.checkpoint = contents.checkpoint
        self._in_fp8 = {n for n, h in contents.headers.items() if _format_of(h)}
        self.headers: dict[str, Tensor] = {}
        for name, header in contents.headers.items():
            if (stored := _format_of(header)) is None:
                assert isinstance(header, Tensor)
                if not (self._in_fp8 and is_activation_scale(name)):
                    self.headers[name] = header
            elif is_four_bit(format) and not is_four_bit(stored):
                self.headers[name] = torch.empty(header.shape, dtype=torch.bfloat16, device="meta")
            else:
                raise ValueError(
                    f"{self.checkpoint.path} is already quantized: {name} is in {stored}, "
                    "and only FP8 can be quantized again, to 4 bits"
                )

    def size(self, name: str) -> int:
        return sum(self.checkpoint.tensors[part].size for part in self.contents.parts[name])

    def read(self, name: str) -> Tensor:
        dtype = self.headers[name].dtype
        return decoded(self.contents.read(name), dtype).to(dtype)

    def pieces(self, name: str, length: int) -> Iterator[Tensor]:
        """The tensor, `length` rows or matrices at a time."""
        if name not in self._in_fp8:
            yield from self.checkpoint.read_pieces(name, length)
            return
        weight = self.contents.read(name)
        if len(weight.shape) == 2:
            yield from decoded(weight, torch.float32).float().split(length)
        else:
            for start in range(0, weight.shape[0], length):
                yield decoded(weight[start : start + length], torch.float32).float()
