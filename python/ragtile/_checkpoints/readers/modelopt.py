"""NVFP4 as NVIDIA's Model Optimizer exports it."""

from collections.abc import Collection

from ragtile._checkpoints.files import Json
from ragtile._checkpoints.readers.common import Readers, Take, stems
from ragtile._checks import check_choice
from ragtile._quantized import Quantized

MARKER_FILE = "hf_quant_config.json"


def _read(take: Take, name: str) -> Quantized:
    data, scales = take(name), take(f"{name}_scale")
    return Quantized(data, scales, "nvfp4", global_scale=take(f"{name}_scale_2"))


def readers(marker: Json, names: Collection[str]) -> Readers:
    check_choice("quant_algo", marker.get("quant_algo"), ("NVFP4", "W4A16_NVFP4"))
    return dict.fromkeys(stems(names, "_scale_2"), _read)
