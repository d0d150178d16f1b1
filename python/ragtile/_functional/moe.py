"""`moe`: chooses between the inference operator and the autograd node."""

from torch import Tensor

from ragtile._functional.experts import (
    Accumulators,
    Experts,
    checked_accumulators,
    checked_call,
    dtype_for,
    experts_of,
    wants_gradients,
)
from ragtile._functional.gating import checked_gating
from ragtile._functional.moe_autograd import differentiable_moe
from ragtile._functional.weights import Weights
from ragtile._ops.moe import ROUTED
from ragtile._ops.operand import from_block_fp8, from_plain, from_quantized
from ragtile._ops.registry import can_skip_dispatcher, exported
from ragtile._tensor.checks import FLOATS
from ragtile._tensor.formats import FP8_1X128
from ragtile._tensor.quantized import Quantized


def _checked_by_cpp(
    experts: Experts,
    hidden: Tensor | Quantized,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    out: Tensor | None,
) -> Tensor | None:
    """Eager inference, with the least host time. None if C++ cannot take the call as it stands."""
    gate_up, down, gate_up_bias, down_bias = experts[:4]
    if not (isinstance(gate_up, Quantized) and isinstance(down, Quantized)):
        return None
    if type(hidden) is Tensor:
        rows = from_plain(hidden)
    elif isinstance(hidden, Quantized) and hidden.format == FP8_1X128:
        rows = from_quantized(hidden)
    else:
        return None
    first, second = from_quantized(gate_up), from_quantized(down)
    if not (
        can_skip_dispatcher(
            (*rows[:2], ids, weights, expert_map, out, gate_up_bias, down_bias, *first, *second)
        )
        and type(weights) is Tensor
        and rows[0].dim() == 2
        and weights.dtype in FLOATS
        and (out is None or type(out) is Tensor)
    ):
        return None
    result = dtype_for(hidden) if out is None else out
    try:
        return ROUTED.without_dispatcher(
            result, rows, first, second, experts.options(), ids, weights, expert_map
        )
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        failure = error
    # Python's checks take longer than the call, so they run only to word its error.
    checked_call(experts, hidden, ids, weights, expert_map, out)
    raise failure


def moe(
    hidden: Tensor | Quantized,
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
    gated: bool = True,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    accumulate_into: Accumulators | None = None,
) -> Tensor:
    """Sends each token through its experts, and sums the results by their weights.

    An expert computes `down(activation(gate) * (up + up_offset))`. The layer is differentiable,
    and `Quantized` weights are frozen.

    Args:
        hidden: `[..., H]`. The result has its shape, and its dtype or autocast's. For a `Quantized`
            in `fp8_1x128`, the result is BF16.
        gate_up: `[E, 2I, H]`, gate rows first.
        down: `[E, H, I]`. Both are `Quantized`, or each is plain or a `WeightCache`.
        topk_ids: int32 or int64 `[..., k]`. An id outside `[0, E)` adds nothing.
        topk_weights: `[..., k]`, of any float type.
        gate_up_bias: `[E, 2I]`.
        down_bias: `[E, H]`.
        activation: `silu`, `gelu`, `gelu_tanh`, `quick_gelu` or `relu2`.
        clamp: first limit gate to at most this, and up to within plus or minus this.
        up_offset: added to up after the clamp.
        interleaved: gate and up rows alternate.
        max_sms: on a GPU, each GEMM uses at most this many multiprocessors.
        activation_format: `fp8_1x128` multiplies MXFP4 weights by FP8 activations. By default, the
            microscaled formats take BF16 activations, and all other weights take FP8.
        gated: if False, `gate_up` is `[E, I, H]`, and an expert computes `down(activation(gate))`.
        expert_map: int32, with the expert that each id stands for, or -1 for none.
        out: where to write the result, in any float type. It may be `hidden`.
        accumulate_into: for each of `gate_up` and `down`, None or a contiguous FP32 tensor of its
            shape. The backward pass adds that weight's gradient to it, and leaves `grad` alone.
    """
    gating = checked_gating(activation, clamp, up_offset, interleaved, gated)
    experts = experts_of(
        gate_up, down, (gate_up_bias, down_bias), gating, max_sms, activation_format
    )
    call = experts, hidden, topk_ids, topk_weights, expert_map, out
    if accumulate_into is None and (tokens := _checked_by_cpp(*call)) is not None:
        return tokens
    rows, ids, weights = checked_call(*call)
    accumulators: Accumulators = None, None
    if accumulate_into is not None:
        accumulators = checked_accumulators(
            accumulate_into, experts, hidden=rows, topk_weights=weights
        )
    dtype, inputs = dtype_for(hidden), (rows, weights, *experts.named_tensors().values())
    if wants_gradients(experts, rows, weights):
        tokens = differentiable_moe(experts, rows, ids, weights, expert_map, dtype, accumulators)
        return exported(tokens.view(hidden.shape), *inputs)
    operand = from_plain(rows)
    if isinstance(hidden, Quantized):
        scales = hidden.scales.expand(*hidden.shape[:-1], -1).flatten(0, -2)
        operand = from_block_fp8(FP8_1X128, rows, scales)
    result = dtype if out is None else out.flatten(0, -2)
    tokens = ROUTED(result, *operand, *experts.arguments(), ids, weights, expert_map)
    return exported(tokens.view(hidden.shape), *inputs) if out is None else out
