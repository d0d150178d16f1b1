"""A shared expert, which every token takes beside its routed ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from ragtile._functional.experts import Experts
from ragtile._functional.weights import operands_of
from ragtile._ops.moe import Routing, SharedOperands
from ragtile._ops.operand import Operand, from_frozen, from_plain
from ragtile._tensor.checks import FLOATS, check_device, check_sizes, check_tensor
from ragtile._tensor.formats import BFLOAT16, ROW_FORMATS
from ragtile._tensor.quantized import Quantized

SharedPair = tuple[Quantized | Tensor, Quantized | Tensor]


class Shared(NamedTuple):
    gate_up: Quantized | Tensor
    down: Quantized | Tensor
    weights: Tensor | None  # [T]
    is_bfloat16: bool  # Plain weights are multiplied as they are, unless the experts' mean FP8.

    def plain_tensors(self) -> dict[str, Tensor]:
        named = zip(("shared gate_up", "shared down", "shared_weights"), self, strict=False)
        return {name: value for name, value in named if isinstance(value, Tensor)}

    def operands(self) -> SharedOperands:
        return SharedOperands(self._operand(self.gate_up), self._operand(self.down), self.weights)

    def _operand(self, weight: Quantized | Tensor) -> Operand:
        if isinstance(weight, Quantized):
            return from_frozen("shared", weight)
        if self.is_bfloat16:
            return from_plain(weight.detach())
        data, scales, _, encoding = operands_of(weight[None]).straight
        assert scales is not None
        return Operand(data[0], scales[0], None, encoding)

    def as_layer(self, routed: Experts, routing: Routing) -> tuple[Experts, Routing]:
        """A layer of one expert, which is how it gets its gradients."""
        self._check_shapes(routed)
        settings = routed.settings._replace(activation_format=self._activation_format(routed))
        ids = routing.ids.new_zeros(1, 1).expand(routing.ids.shape[0], 1)
        weights = torch.ones_like(ids).float() if self.weights is None else self.weights[:, None]
        experts = Experts(_as_stack(self.gate_up), _as_stack(self.down), None, None, settings)
        return experts, Routing(ids, weights, None)

    def _check_shapes(self, routed: Experts) -> None:
        """The checks of that layer would name its stacks, and not the caller's matrices."""
        width, inner = routed.down_shape()[1], self.down.shape[1]
        rows = {"2I": 2 * inner} if routed.settings.gating.gated else {"I": inner}
        check_sizes("shared down", self.down.shape, {"H": width, "I": None})
        check_sizes("shared gate_up", self.gate_up.shape, {**rows, "H": width})

    def _activation_format(self, routed: Experts) -> str | None:
        """That of the routed experts, if these weights take it."""
        if not isinstance(self.down, Quantized):
            return BFLOAT16 if self.is_bfloat16 else None
        wanted = routed.settings.activation_format
        formats = [each.format for each in self[:2] if isinstance(each, Quantized)]
        takes = {wanted in ROW_FORMATS[format] for format in formats}
        if len(takes) > 1:
            raise ValueError(
                f"shared is in {' and '.join(formats)}, and only one of those takes {wanted} "
                "activations; for gradients, give both one format"
            )
        return wanted if all(takes) else None


def _as_stack(weight: Quantized | Tensor) -> Quantized | Tensor:
    return weight._map(lambda part: part[None]) if isinstance(weight, Quantized) else weight[None]


def checked_shared(
    routed: Experts, hidden: Tensor | Quantized, pair: SharedPair | None, weights: Tensor | None
) -> Shared | None:
    """C++ checks the shapes of the pair."""
    if pair is None:
        if weights is not None:
            raise ValueError("shared_weights is given, but shared is not")
        return None
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise TypeError(f"shared is of type {type(pair).__name__}; it must be (gate_up, down)")
    if isinstance(pair[0], Quantized) != isinstance(pair[1], Quantized):
        raise TypeError("only one of shared's two is a Quantized; both must be, or neither")
    if not isinstance(hidden, Quantized):
        check_tensor("hidden", hidden, FLOATS)
    is_plain = not isinstance(pair[0], Quantized)
    is_bfloat16 = is_plain and (isinstance(routed.down, Quantized) or routed.is_bfloat16())
    for name, weight in zip(("shared gate_up", "shared down"), pair, strict=True):
        if is_plain:
            check_tensor(name, weight, (torch.bfloat16,) if is_bfloat16 else FLOATS)
        if len(weight.shape) != 2:
            raise ValueError(f"{name} has shape {list(weight.shape)}; it must be a matrix")
        check_device(name, weight.device, hidden.device)
    if weights is not None:
        check_tensor("shared_weights", weights, FLOATS)
        tokens = hidden.shape[:-1]
        if weights.shape not in (tokens, (*tokens, 1)):
            raise ValueError(
                f"shared_weights has shape {list(weights.shape)}; it must be {list(tokens)} or "
                f"{[*tokens, 1]}, one for each token"
            )
        weights = weights.flatten()
    return Shared(*pair, weights, is_bfloat16)
