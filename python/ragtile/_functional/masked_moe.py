"""`masked_moe`: the expert layer on rows that a dispatcher has already grouped by expert."""

from torch import Tensor

from ragtile._functional.experts import Experts, check_masked_call, checked_settings, dtype_for
from ragtile._functional.weights import Weights
from ragtile._ops import moe as operators
from ragtile._ops.operand import from_plain, from_quantized
from ragtile._tensor.checks import check_flag
from ragtile._tensor.quantized import Quantized


def masked_moe(
    rows: Tensor | Quantized,
    gate_up: Weights,
    down: Weights,
    counts: Tensor,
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
    out: Tensor | None = None,
    zero_tail: bool = True,
) -> Tensor:
    """Sends the first `counts[e]` rows of `rows[e]` through expert `e`. It has no gradients.

    `rows` and the result are `[E, capacity, H]`, and `counts` is int32 `[E]`. The result's other
    rows are zero, or with `zero_tail=False` are not written. The rest is as in `moe`.
    """
    settings = checked_settings(
        activation, clamp, up_offset, interleaved, max_sms, activation_format, gated
    )
    experts = Experts(gate_up, down, gate_up_bias, down_bias, settings)
    check_flag("zero_tail", zero_tail)
    check_masked_call(experts, rows, counts, out)
    operand = from_quantized(rows) if isinstance(rows, Quantized) else from_plain(rows)
    if out is None:
        return operators.masked_moe(dtype_for(rows), operand, experts.operands(), counts, zero_tail)
    operators.masked_moe_into(out, operand, experts.operands(), counts, zero_tail)
    return out
