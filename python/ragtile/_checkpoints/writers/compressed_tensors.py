"""compressed-tensors' convention. Only block FP8 quantizes the activations too."""

import re
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import pad

from ragtile._checkpoints.files.layout import Json
from ragtile._checkpoints.readers.assembly import has_joined_halves
from ragtile._checkpoints.readers.packings import PER_WORD
from ragtile._checkpoints.readers.scales import SQUARE_BLOCK
from ragtile._checkpoints.readers.schemes import COMPRESSED_TENSORS, PACK_QUANTIZED, STORAGE
from ragtile._checkpoints.writers.common import (
    PER_CHANNEL,
    PER_TENSOR,
    UNQUANTIZED,
    WITH_ZERO_POINTS,
    Layers,
    Shapes,
    Tensors,
    is_four_bit,
    is_integer,
)
from ragtile._tensor.formats import FORMATS, FP8_1X128, FP8_128X128, ceil_div
from ragtile._tensor.quantized import Quantized, global_scale_column, is_per_tensor

NAME = COMPRESSED_TENSORS
# transformers reads what it joins by the first group whose pattern has the word "experts".
_NO_LAYER = "re:^no layer: this group lets transformers load unquantized experts$"
_EXPERTS = r".*\.experts(\.\d+\.\w+)?$"
# With these, servers take the kernels of DeepSeek's models, and compute as ragtile does.
_FP8_ACTIVATIONS = {
    "type": "float",
    "num_bits": 8,
    "strategy": "group",
    "group_size": SQUARE_BLOCK[1],
    "symmetric": True,
    "dynamic": True,
}


def obstacles(shapes: Shapes, format: str) -> dict[str, str]:
    block = FORMATS[format].block_columns
    reason = f"{NAME} needs K to be a multiple of {block}"
    return {name: reason for name, shape in shapes.items() if shape and shape[-1] % block}


def _global_scales(name: str, weight: Quantized) -> Tensor:
    """One for each matrix, or for each half of a joined gate and up."""
    column = global_scale_column(weight)
    is_halved = column.shape[-2] > 1 and has_joined_halves(name, weight.data)
    runs = column.reshape(len(column), 2, -1) if is_halved else column.flatten(-2)
    if runs.shape[-1] > 1 and (runs != runs[..., :1]).any():
        raise ValueError(f"{name} has a global scale for each row, which {NAME} cannot store")
    return runs[..., 0] if is_halved else runs[..., 0].reshape(-1)


def _words(pairs: Tensor) -> Tensor:
    gap = -pairs.shape[-1] % 4
    whole = pad(pairs, (0, gap)) if gap else pairs
    return whole.contiguous().view(-1).view(torch.int32).view(*pairs.shape[:-1], -1)


def _packed_zero_points(name: str, zeros: Tensor) -> Tensor:
    """They are packed along N."""
    *leading, rows, groups = zeros.shape
    if zeros.is_meta:  # Arithmetic there would import PyTorch's compiler, which takes seconds.
        return zeros.new_empty(*leading, ceil_div(rows, PER_WORD), groups, dtype=torch.int32)
    if zeros.max() > 15:
        raise ValueError(f"{name} has a zero point above 15, which {NAME} cannot store")
    even, odd = pad(zeros.mT, (0, rows % 2)).unflatten(-1, (-1, 2)).unbind(-1)
    return _words(even | odd << 4).mT.contiguous()


def _pack_integers(name: str, weight: Quantized) -> Tensors:
    tensors = {
        f"{name}_packed": _words(weight.data),
        f"{name}_scale": weight.scales,
        f"{name}_shape": torch.tensor(weight.shape, device="cpu"),
    }
    if weight.zero_points is not None:
        tensors[f"{name}_zero_point"] = _packed_zero_points(name, weight.zero_points)
    return tensors


def pack(name: str, weight: Quantized) -> Tensors:
    if is_integer(weight.format):
        return _pack_integers(name, weight)
    scales = weight.scales.view(torch.uint8) if weight.format.startswith("mx") else weight.scales
    if is_per_tensor(weight) and len(weight.shape) == 2:
        scales = scales.reshape(1)
    tensors = {name + "_packed" * is_four_bit(weight.format): weight.data, f"{name}_scale": scales}
    if weight.global_scale is not None:
        tensors[f"{name}_global_scale"] = _global_scales(name, weight).reciprocal()
    return tensors


def _integer_group(scheme: str, targets: list[str]) -> Json:
    format = scheme.removesuffix(WITH_ZERO_POINTS)
    weights: Json = {"type": "int", "num_bits": 4, "strategy": "group"}
    weights["group_size"] = FORMATS[format].block_columns
    weights |= {"symmetric": scheme == format, "dynamic": False}
    return {"targets": targets, "format": PACK_QUANTIZED, "weights": weights}


def _group(format: str, targets: list[str]) -> Json:
    if is_integer(format):
        return _integer_group(format, targets)
    weights: Json = {"type": "float", "num_bits": 4 if is_four_bit(format) else 8}
    if format == FP8_128X128:
        weights |= {"strategy": "block", "block_structure": list(SQUARE_BLOCK)}
    elif format in (PER_CHANNEL, PER_TENSOR):
        weights["strategy"] = format
    else:
        scale_dtype = {FP8_1X128: None, "nvfp4": "torch.float8_e4m3fn"}.get(format, "torch.uint8")
        weights["group_size"] = FORMATS[format].block_columns
        weights["strategy"] = "tensor_group" if format == "nvfp4" else "group"
        weights["scale_dtype"] = scale_dtype
    has_float_scales = format in (FP8_128X128, PER_CHANNEL, PER_TENSOR)
    weights |= {"symmetric": True, "dynamic": False}
    storage = STORAGE[FP8_1X128 if has_float_scales else format]
    group: Json = {"targets": targets, "format": storage, "weights": weights}
    return group | ({"input_activations": _FP8_ACTIVATIONS} if format == FP8_128X128 else {})


def _targets(layers: Layers) -> dict[str, list[str]]:
    """For each scheme. Readers name some layers their own way, so patterns are safer than names."""
    schemes = dict(layers.quantized)
    targets = defaultdict(list)
    if len(set(schemes.values())) > 1:
        experts = {name: own for name, own in schemes.items() if re.match(_EXPERTS, name)}
        if len(of_experts := set(experts.values())) == 1:
            targets[of_experts.pop()].append(f"re:{_EXPERTS}")
            schemes = {name: own for name, own in schemes.items() if name not in experts}
    if len(of_others := set(schemes.values())) == 1:
        targets[of_others.pop()] += ["Linear", *layers.quantized_embeddings]
    else:
        for name, own in schemes.items():
            targets[own].append(name)
    return targets


def marker(layers: Layers) -> Json:
    targets = _targets(layers)
    # Without a pattern for experts, transformers reads what it joins by the first group.
    formats = sorted(targets, key=lambda own: (own != layers.converted_scheme, own))
    groups = [_group(own, targets[own]) for own in formats]
    if layers.converted_scheme == UNQUANTIZED and is_four_bit(formats[0]):
        groups.append(_group(PER_CHANNEL, [_NO_LAYER]))  # In 4 bits it would drop plain tensors.
    return {
        "quant_method": NAME,
        "format": groups[0]["format"] if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(layers.kept),
    }
