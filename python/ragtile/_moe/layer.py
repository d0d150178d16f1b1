"""`moe`: chooses between the single inference operator and the differentiable operations."""

import torch
from torch import Tensor

from ragtile import _native
from ragtile._checks import (
    FLOATS,
    are_concrete,
    check_activation_format,
    checked_max_sms,
    has_tangent,
)
from ragtile._formats import FP8_128X128
from ragtile._linear import linear, result_dtype
from ragtile._moe.autograd import Combine, Gate, Scatter
from ragtile._moe.experts import Experts, Weights, checked_call
from ragtile._moe.gating import checked_gating
from ragtile._ops.moe import ACTIVATION_FORMATS, moe_without_dispatcher, quantized_moe
from ragtile._ops.operand import Operand, from_block_fp8, from_quantized
from ragtile._ops.registry import can_skip_dispatcher
from ragtile._ops.rows import sort
from ragtile._ops.training import quantize_both_ways
from ragtile._quantized import Quantized
from ragtile._weight_cache import WeightCache, poisoned_if_stale, uncached


def _differentiable(
    experts: Experts, hidden: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    gate_up, down, gate_up_bias, down_bias, gating, max_sms, _ = experts
    assert not isinstance(gate_up, Quantized)
    assert not isinstance(down, Quantized)
    sizes = ids.numel(), *uncached(gate_up).shape
    if are_concrete(*sizes):
        _native.check_training_sizes(*sizes)
        _native.check_training_sizes(ids.numel(), *uncached(down).shape)
    ends, slot_rows = sort(ids, experts.local_count())
    rows = Scatter.apply(hidden, slot_rows)
    rows = linear(rows, gate_up, ends, gate_up_bias, torch.bfloat16, max_sms=max_sms)
    rows = Gate.apply(rows, gating)
    rows = linear(rows, down, ends, down_bias, torch.bfloat16, max_sms=max_sms)
    tokens: Tensor = Combine.apply(rows, weights, slot_rows, dtype)
    return tokens


def _operand(weights: Weights) -> Operand:
    if isinstance(weights, Quantized):
        return from_quantized(weights)
    if isinstance(weights, WeightCache):
        data, scales = weights._copies[:2]
        return from_block_fp8(FP8_128X128, data, poisoned_if_stale(weights, scales))
    return from_block_fp8(FP8_128X128, *quantize_both_ways(weights, None, FP8_128X128, None)[:2])


def _inference(
    experts: Experts, hidden: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    gate_up, down, gate_up_bias, down_bias, gating, max_sms, activations = experts
    operands = (hidden, ids, weights, *_operand(gate_up), *_operand(down))
    options = (gate_up_bias, down_bias, *gating, max_sms, ACTIVATION_FORMATS[activations])
    tokens: Tensor = quantized_moe(dtype, *operands, *options)
    return tokens


def run_experts(
    experts: Experts, hidden: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    """`moe` on checked matrices. It gives the same bits with and without gradients."""
    tensors = [t for t in (hidden, weights, *experts.named_tensors().values()) if t is not None]
    if any(has_tangent(t) or (torch.is_grad_enabled() and t.requires_grad) for t in tensors):
        return _differentiable(experts, hidden, ids, weights, dtype)
    return _inference(experts, hidden, ids, weights, dtype)


def _checked_by_cpp(
    experts: Experts, hidden: Tensor, ids: Tensor, weights: Tensor
) -> Tensor | None:
    """Eager inference, with the least host time. None if C++ cannot take the call as it stands."""
    gate_up, down, gate_up_bias, down_bias, gating, max_sms, activations = experts
    if not (isinstance(gate_up, Quantized) and isinstance(down, Quantized)):
        return None
    first, second = from_quantized(gate_up), from_quantized(down)
    if not (
        can_skip_dispatcher((hidden, ids, weights, gate_up_bias, down_bias, *first, *second))
        and type(hidden) is type(weights) is Tensor
        and hidden.dim() == 2
        and weights.dtype in FLOATS
    ):
        return None
    options = (gate_up_bias, down_bias, *gating, max_sms, ACTIVATION_FORMATS[activations])
    try:
        return moe_without_dispatcher(
            result_dtype(hidden), hidden, ids, weights, first, second, *options
        )
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        failure = error
    # Python's checks take longer than the call, so they run only to word its error.
    checked_call(experts, hidden, ids, weights)
    raise failure


def moe(
    hidden: Tensor,
    gate_up: Weights,
    down: Weights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    clamp: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    max_sms: int | None = None,
    activation_format: str | None = None,
) -> Tensor:
    """Sends each token through its experts, and sums the results by their weights.

    An expert computes `down(activation(gate) * (up + up_offset))`. With plain or cached weights
    the layer is differentiable.

    Args:
        hidden: `[..., H]`. The result has its shape, and its dtype or autocast's.
        gate_up: `[E, 2I, H]`, gate rows first.
        down: `[E, H, I]`. Both are `Quantized`, or each is plain or a `WeightCache`.
        topk_ids: int32 or int64 `[..., k]`. An id outside `[0, E)` adds nothing.
        topk_weights: `[..., k]`, of any float type.
        gate_up_bias: `[E, 2I]`.
        down_bias: `[E, H]`.
        activation: `silu`, `gelu`, `gelu_tanh` or `quick_gelu`.
        clamp: first limit gate to at most this, and up to within plus or minus this.
        up_offset: added to up after the clamp.
        interleaved: gate and up rows alternate.
        max_sms: on a GPU, each GEMM uses at most this many multiprocessors.
        activation_format: `fp8_1x128` multiplies MXFP4 weights by FP8 activations. By default, the
            microscaled formats take BF16 activations, and all other weights take FP8.
    """
    gating = checked_gating(activation, clamp, up_offset, interleaved)
    if activation_format is not None:
        check_activation_format(activation_format)
    experts = Experts(
        gate_up, down, gate_up_bias, down_bias, gating, checked_max_sms(max_sms), activation_format
    )
    if (result := _checked_by_cpp(experts, hidden, topk_ids, topk_weights)) is not None:
        return result
    tokens, ids, weights = checked_call(experts, hidden, topk_ids, topk_weights)
    return run_experts(experts, tokens, ids, weights, result_dtype(hidden)).view(hidden.shape)
