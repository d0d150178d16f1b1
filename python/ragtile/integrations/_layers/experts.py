"""What a layer of experts from transformers tells about itself."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import ragtile


def has_dense_input(experts: nn.Module) -> bool:
    """Llama 4's experts are outside transformers' interface. Each gets a row for every token."""
    return type(experts).__name__ == "Llama4TextExperts"


def stack_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def has_stacks(module: nn.Module) -> bool:
    is_experts = hasattr(module, "_apply_gate") or has_dense_input(module)
    return is_experts and all(name in module._parameters for name in stack_names(module))


def holds_transposed(experts: nn.Module) -> bool:
    return bool(getattr(experts, "is_transposed", has_dense_input(experts)))


def is_fp8(experts: Any) -> bool:
    return hasattr(experts, "down_proj_scale_inv")


class UsualGate:
    """For experts whose class has no `_apply_gate`."""

    act_fn: Callable[[Tensor], Tensor]

    def _apply_gate(self, rows: Tensor) -> Tensor:
        gate, up = rows.chunk(2, -1)
        return self.act_fn(gate) * up


def activate(experts: Any, rows: Tensor) -> Any:
    """What the experts compute between their two products."""
    if not getattr(experts, "has_gate", True):
        return experts.act_fn(rows)
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(rows)
    return getattr(experts, "_kind", UsualGate)._apply_gate(experts, rows)


def chooses_ragtile(module: Any) -> bool:
    return getattr(getattr(module, "config", None), "_experts_implementation", None) == "ragtile"


def is_on_ragtile(layer: Any) -> bool:
    return hasattr(layer, "_apply_gate") and chooses_ragtile(layer)


def uses_ragtile(model: nn.Module) -> bool:
    ours = ragtile.nn.QuantizedModule
    return any(isinstance(each, ours) or chooses_ragtile(each) for each in model.modules())
