"""What the products of training multiply by, for each kind of weight."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from ragtile._ops.operand import Operand, from_block_fp8, from_plain, from_quantized
from ragtile._ops.training import quantize_both_ways, requantize_transposed
from ragtile._tensor.checks import FLOATS, check_like
from ragtile._tensor.formats import FP8_128X128
from ragtile._tensor.quantized import Quantized


class Kept(NamedTuple):
    """What a backward pass needs of a weight: an operand, which may be absent."""

    data: Tensor | None = None
    scales: Tensor | None = None
    extra: Tensor | None = None
    encoding: int = 0
    is_transposed: bool = False

    def tensors(self) -> tuple[Tensor | None, ...]:
        """For `save_for_backward`. `Kept(*tensors, *settings)` is this again."""
        return self.data, self.scales, self.extra

    def settings(self) -> tuple[int, bool]:
        return self.encoding, self.is_transposed

    def transposed(self) -> Operand:
        """The weight's transpose in fp8_128x128, for the gradient of its input."""
        assert self.data is not None
        operand = Operand(self.data, self.scales, self.extra, self.encoding)
        if self.is_transposed:
            return operand
        if self.scales is None:
            return quantize_both_ways(self.data, None, None, FP8_128X128).transposed(FP8_128X128)
        return from_block_fp8(FP8_128X128, *requantize_transposed(operand))


class WeightOperands(NamedTuple):
    source: Tensor | None  # what gets the gradient
    straight: Operand
    kept: Kept


class HasCopies:
    """A weight that brings its FP8 copies. Unless it is a tensor itself, it has a `weight`."""

    @property
    def weight(self) -> Tensor:
        raise NotImplementedError

    def _operands(self, input_gradient: bool) -> WeightOperands:
        raise NotImplementedError


Weights = Quantized | Tensor | HasCopies


def uncached(weights: Tensor | HasCopies) -> Tensor:
    is_cache = isinstance(weights, HasCopies) and not isinstance(weights, Tensor)
    return weights.weight if is_cache else weights  # type: ignore[union-attr, return-value]


def check_weight(weight: Tensor) -> None:
    check_like("weight", weight, FLOATS, {"G": None, "N": None, "K": None})


def _of_plain(weight: Tensor, input_gradient: bool) -> WeightOperands:
    # Making both copies at once is faster. But FSDP gathers a weight for each pass, and a copy
    # that waited for the backward pass would undo its sharding.
    both = input_gradient and not (dist.is_available() and dist.is_initialized())
    copies = quantize_both_ways(weight.detach(), None, FP8_128X128, FP8_128X128 if both else None)
    if both:
        kept = Kept(*copies.transposed(FP8_128X128), True)
    else:
        kept = Kept(*from_plain(weight.detach())) if input_gradient else Kept()
    return WeightOperands(weight, copies.straight(FP8_128X128), kept)


def operands_of(weights: Weights, input_gradient: bool = False) -> WeightOperands:
    """`input_gradient` says whether a backward pass will multiply by the transpose."""
    if isinstance(weights, Quantized):
        operand = from_quantized(weights)
        return WeightOperands(None, operand, Kept(*operand) if input_gradient else Kept())
    if isinstance(weights, HasCopies):
        return weights._operands(input_gradient)
    return _of_plain(weights, input_gradient)
