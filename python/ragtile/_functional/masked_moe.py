"""`masked_moe`: the expert layer on rows that a dispatcher has already grouped by expert."""

import torch
from torch import Tensor

from ragtile import _native
from ragtile._functional.experts import (
    check_experts,
    check_no_gradients,
    check_out,
    checked_rows,
    dtype_for,
    experts_of,
)
from ragtile._functional.gating import checked_gating
from ragtile._functional.weights import Weights
from ragtile._ops.moe import MASKED
from ragtile._ops.operand import from_plain, from_quantized
from ragtile._tensor.checks import are_concrete, check_flag, check_like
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
    gating = checked_gating(activation, clamp, up_offset, interleaved, gated)
    experts = experts_of(
        gate_up, down, (gate_up_bias, down_bias), gating, max_sms, activation_format
    )
    check_flag("zero_tail", zero_tail)
    width, _, device = check_experts(experts)
    count = experts.local_count()
    values = checked_rows("rows", rows, experts)
    check_like("rows", values, (values.dtype,), {"E": count, "capacity": None, "H": width}, device)
    if are_concrete(*values.shape):
        _native.check_limits("rows", values.shape)
    check_like("counts", counts, (torch.int32,), {"E": count}, device)
    if out is not None:
        check_out(out, rows)
    check_no_gradients(experts, rows=rows, out=out)
    operand = from_quantized(rows) if isinstance(rows, Quantized) else from_plain(rows)
    result = dtype_for(rows) if out is None else out
    return MASKED(result, *operand, *experts.arguments(), counts, zero_tail)
