"""compressed-tensors' convention, for weights only. Its global scale is the reciprocal of ours."""

from collections.abc import Collection, Sequence
from functools import partial

import torch

from ragtile._checkpoints.conventions.common import Layers, Readers, Tensors, stems
from ragtile._checkpoints.files import Json, as_object
from ragtile._checks import FLOATS, check_tensor
from ragtile._formats import FORMATS
from ragtile._quantized import Quantized

NAME = "compressed-tensors"
HAS_STACKS = False
_STORAGE = {
    "fp8_1x128": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}


def _data_name(name: str, format: str) -> str:
    return f"{name}_packed" if FORMATS[format].per_byte == 2 else name


def _elements(format: str) -> Json:
    spec = FORMATS[format]
    return {"type": "float", "num_bits": 8 // spec.per_byte, "group_size": spec.block_columns}


def layout(format: str) -> dict[str, str]:
    return {}


def obstacle(name: str, shape: Sequence[int], format: str) -> str | None:
    block = FORMATS[format].block_columns
    return f"{NAME} needs K to be a multiple of {block}" if shape[-1] % block else None


def pack(name: str, weight: Quantized) -> Tensors:
    scales = weight.scales.view(torch.uint8) if weight.format.startswith("mx") else weight.scales
    tensors = {_data_name(name, weight.format): weight.data, f"{name}_scale": scales}
    if weight.global_scale is not None:
        tensors[f"{name}_global_scale"] = weight.global_scale.reciprocal().reshape(-1)
    return tensors


def marker(format: str, layers: Layers) -> Json:
    scale_dtype = {"fp8_1x128": None, "nvfp4": "torch.float8_e4m3fn"}.get(format, "torch.uint8")
    weights = _elements(format) | {
        "strategy": "tensor_group" if format == "nvfp4" else "group",
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": scale_dtype,
    }
    targets = ["Linear", *layers.quantized_embeddings]
    group = {"targets": targets, "format": _STORAGE[format], "weights": weights}
    return {
        "quant_method": NAME,
        "format": _STORAGE[format],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(layers.kept),
    }


def _read(format: str, tensors: Tensors, name: str) -> Quantized:
    data, scales = tensors.pop(_data_name(name, format)), tensors.pop(f"{name}_scale")
    if format == "nvfp4":
        global_scale = tensors.pop(f"{name}_global_scale").float().reciprocal()
        return Quantized(data, scales, format, global_scale=global_scale.squeeze())
    if format == "fp8_1x128":
        check_tensor("its scale", scales, FLOATS)
        return Quantized(data, scales.float(), format)
    check_tensor("its scale", scales, (torch.uint8, torch.float8_e8m0fnu))
    return Quantized(data, scales.view(torch.float8_e8m0fnu), format)


def _format_of(group: Json, default_storage: object) -> str:
    storage = group.get("format") or default_storage
    weights = as_object(group.get("weights"), "weights in config_groups")
    elements = {key: weights.get(key) for key in ("type", "num_bits", "group_size")}
    for format, known in _STORAGE.items():
        if (storage, elements) == (known, _elements(format)):
            return format
    raise ValueError(f"{NAME}' format {storage!r} with weights of {elements} cannot be read")


def readers(marker: Json, names: Collection[str]) -> Readers:
    if marker.get("transform_config"):
        raise ValueError("transform_config is set; weights that were transformed cannot be read")
    groups = as_object(marker.get("config_groups"), "config_groups")
    formats = {
        _format_of(as_object(group, name), marker.get("format")) for name, group in groups.items()
    }
    if len(formats) != 1:
        raise ValueError(f"config_groups has the formats {sorted(formats)}; it must have one")
    (format,) = formats
    # Activations and caches have scales too, but no data beside them.
    weights = [
        name
        for name in stems(names, "_scale")
        if name.endswith("weight") or _data_name(name, format) in names
    ]
    return dict.fromkeys(weights, partial(_read, format))
