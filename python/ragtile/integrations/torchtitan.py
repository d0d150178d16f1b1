"""The routed experts of torchtitan 0.4.0, in block FP8.

Pass it `--override ragtile.integrations.torchtitan.fp8_experts`.
"""

import dataclasses
import functools
from typing import Any

from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.models.common.linear import GroupedLinear

import ragtile

__all__ = ["fp8_experts"]


class _Fp8GroupedLinear(GroupedLinear):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        ragtile.nn.gather_in_fp8(self, "weight")

    def _grouped_mm(self, *, input_RI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
        return ragtile.grouped_linear(input_RI, weight_EOI, offsets_E)


@functools.cache
def _fp8_config(stock_config: Any) -> Any:
    """Ours goes just above `GroupedLinear`, so that a subclass's bias or adapter stays on top."""
    stock = stock_config._owner
    if any(kind.__module__.startswith("torchtitan.quantization") for kind in stock.__mro__):
        raise ValueError(f"{stock.__name__} is quantized already; use its converter or ragtile")
    bases = (_Fp8GroupedLinear,) if stock is GroupedLinear else (stock, _Fp8GroupedLinear)
    config = dataclasses.make_dataclass(
        "Config", [], bases=(stock_config,), kw_only=True, slots=True
    )
    name = f"Ragtile{stock.__name__}"
    config.__qualname__ = f"{name}.Config"  # torchtitan logs this for each layer that it switches.
    layer: Any = type(name, bases, {"Config": config, "__module__": __name__})
    return layer.Config


@override(target=GroupedLinear.Config, description="ragtile's block FP8 experts")  # type: ignore[untyped-decorator]
def fp8_experts(config: Any) -> Any:
    """Returns the config of a layer that multiplies in FP8, and that FSDP2 gathers in FP8."""
    return derive(config, _fp8_config(config.__class__))
