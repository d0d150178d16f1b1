"""The steps of an expert layer around its GEMMs, as operators with gradients.

`places` is `[T, k]`: the sorted row of each of a token's slots, or -1. Rows that no slot has are
never written, and never reach a result.
"""

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.registry import define_filling

GATING = "int activation, float clamp, float up_offset, bool interleaved"

_sort = define_filling(
    "sort",
    "(Tensor ids, int experts) -> (Tensor, Tensor)",
    lambda ids, experts: (
        ids.new_empty(experts, dtype=torch.int32),
        ids.new_empty(ids.shape, dtype=torch.int32),
    ),
    lambda out, ids, _: _native.sort(out[0], out[1], ids),
)
scatter = define_filling(
    "scatter",
    "(Tensor tokens, Tensor places, Tensor? weights, SymInt rows, ScalarType dtype) -> Tensor",
    lambda tokens, places, weights, rows, dtype: tokens.new_empty(
        rows, tokens.shape[1], dtype=dtype
    ),
    lambda out, tokens, places, weights, *_: _native.scatter(out, None, tokens, places, weights),
)
sum_rows = define_filling(
    "combine",
    "(Tensor rows, Tensor places, Tensor? weights, ScalarType dtype) -> Tensor",
    lambda rows, places, _, dtype: rows.new_empty(places.shape[0], rows.shape[1], dtype=dtype),
    lambda out, rows, places, weights, _: _native.combine(out, rows, places, weights),
)
slot_products = define_filling(
    "slot_products",
    "(Tensor tokens, Tensor rows, Tensor places) -> Tensor",
    lambda tokens, _, places: tokens.new_empty(places.shape, dtype=torch.float32),
    lambda out, tokens, *rest: _native.slot_products(out, tokens.contiguous(), *rest),
)
apply_gating = define_filling(
    "gate",
    f"(Tensor both, {GATING}) -> Tensor",
    lambda both, *_: both.new_empty(both.shape[0], both.shape[1] // 2),
    lambda out, both, *gating: _native.gate(out, both, None, gating),
)
gate_gradient = define_filling(
    "gate_gradient",
    f"(Tensor both, Tensor dy, {GATING}) -> Tensor",
    lambda both, *_: both.new_empty(both.shape),
    lambda out, both, dy, *gating: _native.gate(out, both, dy, gating),
)


def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each expert's end row, and the places."""
    ends, places = _sort(ids, experts)
    return ends, places
