"""`moe`: chooses between the inference operator and the autograd node."""

from typing import TypeGuard

import torch
from torch import Tensor

from ragtile._functional.expert_cache import CachedStack, unwrapped
from ragtile._functional.experts import (
    IDS,
    Accumulators,
    Adapter,
    Experts,
    checked_accumulators,
    checked_call,
    checked_factors,
    checked_settings,
    dtype_for,
    wants_gradients,
)
from ragtile._functional.gradients import unflattened
from ragtile._functional.moe_autograd import differentiable_moe
from ragtile._functional.norm import as_matrix
from ragtile._functional.shared import Shared, SharedPair, checked_shared
from ragtile._functional.weights import Weights
from ragtile._ops import moe as operators
from ragtile._ops.moe import ExpertOperands, Routing
from ragtile._ops.operand import from_block_fp8, from_plain, from_quantized, scales_by_row
from ragtile._ops.registry import can_skip_dispatcher, exported
from ragtile._tensor.checks import FLOATS, check_inference, check_input
from ragtile._tensor.formats import BFLOAT16, FP8_1X128
from ragtile._tensor.quantized import Quantized


def _is_bfloat16(stack: Weights) -> TypeGuard[Tensor]:
    return isinstance(stack, Tensor) and stack.dtype == torch.bfloat16


def _direct_call(
    experts: Experts,
    hidden: Tensor | Quantized,
    routing: Routing,
    shared: Shared | None,
    out: Tensor | None,
) -> Tensor | None:
    """Eager inference, with the least host time. None if C++ cannot take the call as it stands."""
    gate_up, down, (ids, weights, id_map) = experts.gate_up, experts.down, routing
    if isinstance(gate_up, Quantized) and isinstance(down, Quantized):
        stacks = from_quantized(gate_up), from_quantized(down)
    elif experts.is_bfloat16() and _is_bfloat16(gate_up) and _is_bfloat16(down):
        stacks = from_plain(gate_up), from_plain(down)
    else:
        return None
    if type(hidden) is Tensor and hidden.dtype in FLOATS:
        rows = from_plain(hidden)
    elif isinstance(hidden, Quantized) and hidden.format == FP8_1X128:
        rows = from_quantized(hidden)
    else:
        return None
    operands = ExpertOperands(*stacks, experts.options())
    beside = None if shared is None else shared.operands()
    if not (
        type(ids) is type(weights) is Tensor
        and ids.dtype in IDS
        and weights.dtype in FLOATS
        and (id_map is None or (type(id_map) is Tensor and id_map.dtype == torch.int32))
        and rows.data.dim() == 2
        and (out is None or type(out) is Tensor)
        and can_skip_dispatcher(
            (rows, routing, out, operands, shared and (*shared.plain_tensors().values(),))
        )
    ):
        return None
    result = dtype_for(hidden) if out is None else out
    return operators.run_routed(result, rows, operands, routing, beside)


def _with_gradients(
    experts: Experts,
    rows: Tensor,
    routing: Routing,
    shared: Shared | None,
    dtype: torch.dtype,
    accumulators: Accumulators,
) -> Tensor:
    if shared is None:
        return differentiable_moe(experts, rows, routing, dtype, accumulators)
    if shared.is_bfloat16:
        check_inference(**{"the shared expert's input": rows}, **shared.plain_tensors())

    def in_float32(layer: Experts, slots: Routing, into: Accumulators) -> Tensor:
        _, slots = checked_call(layer, rows, slots)
        if wants_gradients(rows, slots.weights, *layer.plain_tensors().values()):
            return differentiable_moe(layer, rows, slots, torch.float32, into)
        return operators.moe(torch.float32, from_plain(rows), layer.operands(), slots, None)

    routed = in_float32(experts, routing, accumulators)
    return (routed + in_float32(*shared.as_layer(experts, routing), (None, None))).to(dtype)


def run_experts(
    experts: Experts,
    hidden: Tensor | Quantized,
    routing: Routing,
    out: Tensor | None,
    accumulate_into: Accumulators | None,
    shared: Shared | None,
) -> Tensor:
    if (
        accumulate_into is None
        and (tokens := _direct_call(experts, hidden, routing, shared, out)) is not None
    ):
        return tokens
    rows, routing = checked_call(experts, hidden, routing, out)
    accumulators: Accumulators = None, None
    if accumulate_into is not None:
        accumulators = checked_accumulators(
            accumulate_into, experts, hidden=rows, topk_weights=routing.weights
        )
    operand = from_plain(rows)
    if isinstance(hidden, Quantized):
        scales = as_matrix(scales_by_row(hidden.scales, hidden.data))
        operand = from_block_fp8(FP8_1X128, rows, scales)
    of_shared = {} if shared is None else shared.plain_tensors()
    if out is not None or isinstance(hidden, Quantized):
        for name, tensor in of_shared.items():
            check_input(name, tensor, FLOATS)
    inputs = rows, routing.weights, *experts.plain_tensors().values(), *of_shared.values()
    if wants_gradients(*inputs):
        tokens = _with_gradients(experts, rows, routing, shared, dtype_for(hidden), accumulators)
    else:
        operands = operand, experts.operands(), routing, shared and shared.operands()
        if out is not None:
            operators.moe_into(as_matrix(out), *operands)
            return out
        tokens = operators.moe(dtype_for(hidden), *operands)
    return exported(unflattened(tokens, hidden.shape), *inputs)


def moe(
    hidden: Tensor | Quantized,
    gate_up: Weights | CachedStack,
    down: Weights | CachedStack,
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
    gated: bool = True,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    accumulate_into: Accumulators | None = None,
    shared: SharedPair | None = None,
    shared_weights: Tensor | None = None,
    gate_up_adapter: Adapter | None = None,
    down_adapter: Adapter | None = None,
) -> Tensor:
    """Sends each token through its experts, and sums the results by their weights.

    An expert computes `down(activation(gate) * (up + up_offset))`. The layer is differentiable,
    and `Quantized` weights are frozen.

    Args:
        hidden: `[..., H]`. The result has its shape, and its dtype or autocast's. For a `Quantized`
            in `fp8_1x128`, the result is BF16.
        gate_up: `[E, 2I, H]`, gate rows first.
        down: `[E, H, I]`. Both are `Quantized`, or each is plain or a `WeightCache`, or they are
            a pair from `ExpertCache.add`.
        topk_ids: int32 or int64 `[..., k]`. An id outside `[0, E)` adds nothing.
        topk_weights: `[..., k]`, of any float type.
        gate_up_bias: `[E, 2I]`.
        down_bias: `[E, H]`.
        activation: `silu`, `gelu`, `gelu_tanh`, `quick_gelu` or `relu2`.
        clamp: first limit gate to at most this, and up to within plus or minus this.
        up_offset: added to up after the clamp.
        interleaved: gate and up rows alternate.
        max_sms: on a GPU, each GEMM uses at most this many multiprocessors.
        activation_format: `fp8_per_token` multiplies 4-bit weights in FP8, and so does `fp8_1x128`
            for MXFP4. `bfloat16` multiplies plain BF16 weights as they are, with no gradients. By
            default, plain weights and block FP8 take FP8 activations, and the others take BF16.
        gated: if False, `gate_up` is `[E, I, H]`, and an expert computes `down(activation(gate))`.
        expert_map: int32, with the expert that each id stands for, or -1 for none.
        out: where to write the result, in any float type. It may be `hidden`.
        accumulate_into: for each of `gate_up` and `down`, None or a contiguous FP32 tensor of its
            shape. The backward pass adds that weight's gradient to it, and leaves `grad` alone.
        shared: `(gate_up, down)` of an expert that every token takes too, `[2I, H]` and `[H, I]`
            with an I of their own. It has the same gating, and no biases. Beside `Quantized`
            experts, plain weights are BF16 and are multiplied as they are, with no gradients.
        shared_weights: `[...]` or `[..., 1]`, which multiply the shared expert's result.
        gate_up_adapter: `(a, b)`, which are `[E, r, H]` and `[E, 2I, r]`. Each expert's weight
            counts as itself plus `b @ a`, whose factors are multiplied in BF16 and get gradients.
        down_adapter: the same, with `[E, r, I]` and `[E, H, r]`.
    """
    if isinstance(down, CachedStack) and down.format == BFLOAT16:
        activation_format = activation_format or BFLOAT16
    settings = checked_settings(
        activation, clamp, up_offset, interleaved, max_sms, activation_format, gated
    )
    factors = checked_factors(gate_up_adapter, down_adapter)
    experts = Experts(*unwrapped(gate_up, down), gate_up_bias, down_bias, settings, factors)
    routing = Routing(topk_ids, topk_weights, expert_map)
    beside = checked_shared(experts, hidden, shared, shared_weights)
    return run_experts(experts, hidden, routing, out, accumulate_into, beside)
