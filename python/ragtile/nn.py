"""Modules that train in FP8."""

import torch
from torch import Tensor

from ragtile._linear import grouped_linear
from ragtile._weight_cache import attach_cache, cached_or_plain

__all__ = ["GroupedLinear"]


class GroupedLinear(torch.nn.Module):
    """One `torch.nn.Linear` for each group of rows, initialized in the same way."""

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.groups, self.in_features, self.out_features = groups, in_features, out_features

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(groups, out_features, in_features)
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", parameter(groups, out_features) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(self.in_features, 1) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def cache_weights(self) -> None:
        """Quantizes the weight for all calls until it changes. Call again after each step."""
        attach_cache(self, "weight")

    def forward(self, x: Tensor, offs: Tensor, *, accumulate_into: Tensor | None = None) -> Tensor:
        weight = cached_or_plain(self, "weight")
        return grouped_linear(x, weight, offs, bias=self.bias, accumulate_into=accumulate_into)

    def extra_repr(self) -> str:
        return (
            f"groups={self.groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )
