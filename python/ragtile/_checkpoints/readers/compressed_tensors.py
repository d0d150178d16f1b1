"""compressed-tensors' convention, for weights only. Its global scale is the reciprocal of ours."""

from collections.abc import Collection
from functools import partial

import torch

from ragtile._checkpoints.files import Json, as_object
from ragtile._checkpoints.readers.common import Readers, Take, stems
from ragtile._checks import FLOATS, check_tensor
from ragtile._formats import FORMATS
from ragtile._quantized import Quantized

NAME = "compressed-tensors"
STORAGE = {
    "fp8_1x128": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}


def data_name(name: str, format: str) -> str:
    return f"{name}_packed" if FORMATS[format].per_byte == 2 else name


def elements_of(format: str) -> Json:
    spec = FORMATS[format]
    return {"type": "float", "num_bits": 8 // spec.per_byte, "group_size": spec.block_columns}


def _read(format: str, take: Take, name: str) -> Quantized:
    data, scales = take(data_name(name, format)), take(f"{name}_scale")
    if format == "nvfp4":
        global_scale = take(f"{name}_global_scale").float().reciprocal()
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
    for format, known in STORAGE.items():
        if (storage, elements) == (known, elements_of(format)):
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
        if name.endswith("weight") or data_name(name, format) in names
    ]
    return dict.fromkeys(weights, partial(_read, format))
