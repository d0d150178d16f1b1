"""The model that is to be quantized, as plain tensors."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ragtile._checkpoints import markers
from ragtile._checkpoints.contents import Contents, Weight
from ragtile._checkpoints.files import Checkpoint, Json
from ragtile._functional.quantize import dequantize
from ragtile._tensor.formats import FORMATS
from ragtile._tensor.quantized import Quantized

Headers = Mapping[str, Weight]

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


def is_four_bit(format: str) -> bool:
    return format in FORMATS and FORMATS[format].per_byte > 1


def _decoded(weight: Weight, dtype: torch.dtype) -> Tensor:
    return dequantize(weight, dtype) if isinstance(weight, Quantized) else weight.to(dtype)


class Source:
    """Weights that are stored in FP8 are decoded as they are read.

    Attributes:
        headers: every tensor on the meta device.
        decoded: the names of the weights that are stored in FP8.
    """

    def __init__(self, contents: Contents, format: str) -> None:
        self.contents = contents
        self.checkpoint = contents.checkpoint
        self.decoded = {n for n, h in contents.headers.items() if _format_of(h)}
        self.headers: dict[str, Tensor] = {}
        for name, header in contents.headers.items():
            if (stored := _format_of(header)) is None:
                assert isinstance(header, Tensor)
                if not (self.decoded and is_activation_scale(name)):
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
        weight = self.contents.read(name)
        return _decoded(weight, self.headers[name].dtype)

    def pieces(self, name: str, length: int) -> Iterator[Tensor]:
        """The tensor, `length` rows or matrices at a time."""
        if name not in self.decoded:
            yield from self.checkpoint.read_pieces(name, length)
            return
        weight = self.contents.read(name)
        if len(weight.shape) == 2:
            yield from _decoded(weight, torch.float32).split(length)
        else:
            for start in range(0, weight.shape[0], length):
                yield _decoded(weight[start : start + length], torch.float32)
