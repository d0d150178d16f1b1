"""The model that is to be quantized, as plain tensors."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.layout import Json
from ragtile._checkpoints.model import Architecture, Recipe
from ragtile._checkpoints.readers import markers
from ragtile._checkpoints.readers.contents import Contents, Headers, Weight
from ragtile._functional.quantize import dequantize
from ragtile._tensor.checks import FLOATS
from ragtile._tensor.quantized import Quantized

_ACTIVATION_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".output_scale"),
    *("activation_scale", "_proj_input_scale"),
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


def _is_encoded(header: Weight) -> bool:
    """Diffusion models are often cast to FP8, with no scale."""
    return isinstance(header, Quantized) or header.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def is_quantized_stack(recipe: Recipe, headers: Headers) -> bool:
    """It may have been turned. Once decoded, it is stored the way round that the model expects."""
    header = headers[recipe.sources[0]]
    return recipe.only_renames and len(header.shape) == 3 and isinstance(header, Quantized)


def decoded(weight: Weight, dtype: torch.dtype | None) -> Tensor:
    """A plain tensor stays as it is."""
    if isinstance(weight, Tensor):
        return weight
    return dequantize(weight, dtype if dtype in FLOATS else torch.float32)


class Source:
    """Quantized weights are decoded as they are read.

    Attributes:
        headers: every tensor on the meta device.
        encoded: the names of those that are stored quantized.
        parts: for each, the stored tensors that hold it, with the largest first.
    """

    def __init__(self, contents: Contents) -> None:
        self.contents, self.checkpoint = contents, contents.checkpoint
        self.parts = dict(contents.parts)
        self.encoded = {name for name, header in contents.headers.items() if _is_encoded(header)}
        self._restored: dict[str, Callable[[], dict[str, Tensor]]] = {}
        self.headers: dict[str, Tensor] = {}
        for name, header in contents.headers.items():
            if name in self.encoded:
                self.headers[name] = torch.empty(header.shape, dtype=torch.bfloat16, device="meta")
            elif not (self.encoded and is_activation_scale(name)):
                assert isinstance(header, Tensor)
                self.headers[name] = header

    def restore(self, model: Architecture, recipe: Recipe) -> None:
        """Gives the recipe's sources the names and shapes of the unquantized model's files."""

        def restored(read: Callable[[str], Tensor]) -> dict[str, Tensor]:
            return model.revert_others(recipe.convert(map(read, recipe.sources)))

        parts = [part for name in recipe.sources for part in self.parts[name]]
        is_encoded = not self.encoded.isdisjoint(recipe.sources)
        self.encoded.difference_update(recipe.sources)
        for name, header in restored(self.headers.pop).items():
            self.headers[name], self.parts[name] = header, parts
            self._restored[name] = partial(restored, self._decode)
            if is_encoded:
                self.encoded.add(name)

    def size(self, name: str) -> int:
        return sum(self.checkpoint.tensors[part].size for part in self.parts[name])

    def _decode(self, name: str) -> Tensor:
        weight = self.contents.read(name)
        values = decoded(weight, torch.bfloat16)
        return values.bfloat16() if _is_encoded(weight) else values

    def read(self, name: str) -> Tensor:
        return self._restored[name]()[name] if name in self._restored else self._decode(name)

    def stack(self, names: Sequence[str], device: torch.device) -> Tensor:
        """Matrices that were not restored, and are stored alike."""
        if isinstance(self.contents.headers[names[0]], Quantized):
            return decoded(self.contents.read_stack(names, device), torch.float32)
        values = self.checkpoint.read_stack(names, bound_for=device).to(device)
        return values.float() if names[0] in self.encoded else values

    def pieces(self, name: str, length: int, device: torch.device) -> Iterator[Tensor]:
        """A tensor that was not restored, `length` rows or matrices at a time."""
        if not isinstance(self.contents.headers[name], Quantized):
            for values in self.checkpoint.read_pieces(name, length, device):
                yield values.float() if name in self.encoded else values
            return
        weight = self.contents.read(name)
        if len(weight.shape) == 2:
            yield from (rows.to(device) for rows in decoded(weight, torch.float32).split(length))
        else:
            for start in range(0, weight.shape[0], length):
                yield decoded(weight[start : start + length].to(device), torch.float32)
