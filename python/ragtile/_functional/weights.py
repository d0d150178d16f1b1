"""What the products of training multiply by, for each kind of weight."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ragtile._ops.operand import Operand, from_block_fp8, from_plain, from_quantized
from ragtile._ops.training import quantize_both_ways, requantize_transposed
from ragtile._tensor.formats import FP8_128X128
from ragtile._tensor.quantized import Quantized
from ragtile._training.gathered import GatheredWeight, gathered_parts
from ragtile._training.weight_cache import WeightCache, poisoned_if_stale

Weights = Quantized | Tensor | WeightCache


class Kept(NamedTuple):
    """What a backward pass needs of a weight. The first three fields are to be saved."""

    data: Tensor | None = None
    scales: Tensor | None = None
    global_scale: Tensor | None = None
    encoding: int = 0
    is_transposed: bool = False

    def transposed(self) -> Operand:
        """The weight's transpose in fp8_128x128, for the gradient of its input."""
        assert self.data is not None
        operand = self.data, self.scales, self.global_scale, self.encoding
        if self.is_transposed:
            return operand
        if self.scales is None:
            return from_block_fp8(
                FP8_128X128, *quantize_both_ways(self.data, None, None, FP8_128X128)[2:]
            )
        return from_block_fp8(FP8_128X128, *requantize_transposed(*operand))


class WeightOperands(NamedTuple):
    source: Tensor | None  # what gets the gradient
    straight: Operand
    kept: Kept


def _of_cache(cache: WeightCache, input_gradient: bool) -> WeightOperands:
    def checked(data: Tensor, scales: Tensor) -> Operand:
        return from_block_fp8(FP8_128X128, data, poisoned_if_stale(cache, scales))

    if input_gradient and not cache._backward:
        raise ValueError("an input requires a gradient, but a weight's cache has backward=False")
    kept = Kept(*checked(*cache._copies[2:]), True) if input_gradient else Kept()
    return WeightOperands(cache.weight, checked(*cache._copies[:2]), kept)


def _of_gathered(weight: GatheredWeight, input_gradient: bool) -> WeightOperands:
    """FSDP2 frees the operand after the forward pass, and fills it again for the backward pass."""
    operand = from_block_fp8(FP8_128X128, *gathered_parts(weight))
    return WeightOperands(weight, operand, Kept(*operand) if input_gradient else Kept())


def _of_plain(weight: Tensor, input_gradient: bool) -> WeightOperands:
    # Making both copies at once is faster. But FSDP gathers a weight for each pass, and a copy
    # that waited for the backward pass would undo its sharding.
    both = input_gradient and not (dist.is_available() and dist.is_initialized())
    copies = quantize_both_ways(weight.detach(), None, FP8_128X128, FP8_128X128 if both else None)
    if both:
        kept = Kept(*from_block_fp8(FP8_128X128, *copies[2:]), True)
    else:
        kept = Kept(*from_plain(weight.detach())) if input_gradient else Kept()
    return WeightOperands(weight, from_block_fp8(FP8_128X128, *copies[:2]), kept)


def operands_of(weights: Weights, input_gradient: bool = False) -> WeightOperands:
    """`input_gradient` says whether a backward pass will multiply by the transpose."""
    if isinstance(weights, Quantized):
        operand = from_quantized(weights)
        return WeightOperands(None, operand, Kept(*operand) if input_gradient else Kept())
    if isinstance(weights, WeightCache):
        return _of_cache(weights, input_gradient)
    if isinstance(weights, GatheredWeight):
        return _of_gathered(weights, input_gradient)
    return _of_plain(weights, input_gradient)


def gradient_dtype(tensor: Tensor | None) -> torch.dtype | None:
    """A parameter may ask for a gradient of another type than its own."""
    if tensor is None:
        return None
    asks = not torch.compiler.is_compiling() and tensor.is_leaf
    wanted = getattr(tensor, "grad_dtype", None) if asks else None
    return torch.float32 if wanted in (torch.float32, torch.float64) else tensor.dtype
