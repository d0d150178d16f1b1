"""The row operations around an expert layer's GEMMs, as operators.

A slot is one of a token's k choices of expert. `slot_rows` is `[T, k]`, and holds each slot's row
in the order sorted by expert, or -1 if it has no expert. A row that belongs to no slot is never
written, and never reaches a result.
"""

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.operand import Operand
from ragtile._ops.registry import define, define_filling

GATING = "int activation, float clamp, float up_offset, bool interleaved, bool gated"


def _empty_sorted(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    return ids.new_empty(experts, dtype=torch.int32), ids.new_empty(ids.shape, dtype=torch.int32)


def _run_sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    tokens, top_k = ids.shape
    _native.check_moe_sizes(tokens, top_k, experts, 1, 0)
    ends, slot_rows = _empty_sorted(ids, experts)
    _native.sort(ends, slot_rows, ids)
    return ends, slot_rows


def _fake_scatter(
    tokens: Tensor, slot_rows: Tensor, weights: Tensor | None, rows: int, dtype: torch.dtype
) -> Tensor:
    return tokens.new_empty(rows, tokens.shape[1], dtype=dtype)


def _run_scatter(
    tokens: Tensor, slot_rows: Tensor, weights: Tensor | None, rows: int, dtype: torch.dtype
) -> Tensor:
    _native.check_limits("the matrix of all slots' rows", (rows, tokens.shape[1]))
    out = tokens.new_empty(rows, tokens.shape[1], dtype=dtype)
    if torch.is_anomaly_enabled():  # It looks for NaN in all of a gradient, unwritten rows too.
        out.zero_()
    _native.scatter(out, tokens, slot_rows, weights)
    return out


def scatter_quantized_into(out: Operand, tokens: Tensor, slot_rows: Tensor) -> None:
    # C++ cannot see the negative bit, and no dispatcher resolves it on this path.
    _native.scatter_quantized(out, tokens.resolve_neg(), slot_rows)


# Returns each expert's end row, and the slot rows.
sort = define("sort", "(Tensor ids, int experts) -> (Tensor, Tensor)", _run_sort, _empty_sorted)
scatter = define(
    "scatter",
    "(Tensor tokens, Tensor slot_rows, Tensor? weights, SymInt rows, ScalarType dtype) -> Tensor",
    _run_scatter,
    _fake_scatter,
)
combine = define_filling(
    "combine",
    "(Tensor rows, Tensor slot_rows, Tensor? weights, ScalarType dtype) -> Tensor",
    lambda rows, slot_rows, _, dtype: rows.new_empty(
        slot_rows.shape[0], rows.shape[1], dtype=dtype
    ),
    lambda out, rows, slot_rows, weights, _: _native.combine(out, rows, slot_rows, weights),
)
slot_products = define_filling(
    "slot_products",
    "(Tensor tokens, Tensor rows, Tensor slot_rows) -> Tensor",
    lambda tokens, _, slot_rows: tokens.new_empty(slot_rows.shape, dtype=torch.float32),
    lambda out, tokens, *rest: _native.slot_products(out, tokens.contiguous(), *rest),
)
apply_gating = define_filling(
    "gate",
    f"(Tensor both, {GATING}) -> Tensor",
    lambda both, *gating: both.new_empty(both.shape[0], both.shape[1] // (2 if gating[-1] else 1)),
    lambda out, both, *gating: _native.gate(out, both, None, *gating),
)
gate_gradient = define_filling(
    "gate_gradient",
    f"(Tensor both, Tensor dy, {GATING}) -> Tensor",
    lambda both, *_: both.new_empty(both.shape),
    _native.gate,
)
