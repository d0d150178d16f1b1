"""Opens what earlier releases stored.

A pickle names each class by the module that held it. Those that have since moved are listed here.
"""

import pkgutil
import sys
from types import ModuleType
from typing import Any

import torch

from ragtile._tensor.quantized import Quantized

_SHARD = {name: f"ragtile._parallel.shard:{name}" for name in ("QuantizedBuffers", "Shard")}
_GATING = {"Gating": "ragtile._functional.gating:Gating"}
# For each former module, what stands for its names today.
_MOVED: dict[str, dict[str, str]] = {
    "ragtile._gating": _GATING,
    "ragtile._moe": {},
    "ragtile._moe.gating": _GATING,
    "ragtile._moe.shard": _SHARD,
    "ragtile._quantized": {"Quantized": "ragtile._tensor.quantized:Quantized"},
    "ragtile._reuse": {},
    "ragtile._reuse.automatic": {"Reuse": "ragtile._training.automatic:Reuse"},
    "ragtile._reuse.cache": {"AutomaticCache": "ragtile._training.cache:AutomaticCache"},
    "ragtile._shard": _SHARD,
    "ragtile._weight_cache": {"WeightCache": "ragtile._training.weight_cache:WeightCache"},
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(name)
        return pkgutil.resolve_name(_MOVED[self.__name__][name])


def install() -> None:
    sys.modules.update({name: _FormerModule(name) for name in _MOVED})
    torch.serialization.add_safe_globals([(Quantized, "ragtile._quantized.Quantized")])
