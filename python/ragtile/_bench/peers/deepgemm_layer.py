"""An expert layer made of DeepGEMM's grouped GEMM and compiled PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ragtile._bench.peers.deepgemm import import_deepgemm
from ragtile._bench.problems.layers import TOP_K, Layer
from ragtile._tensor.formats import round_up

_Fp8 = tuple[Tensor, Tensor]


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def _quantize(rows: Tensor) -> _Fp8:
    blocks = rows.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2).clamp(min=1e-4) / 448
    return (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def _dispatch(
    hidden: Tensor, ids: Tensor, experts: int, multiple: int
) -> tuple[_Fp8, Tensor, Tensor]:
    """Padded rows in a buffer for the worst routing, each row's expert, and each slot's row."""
    slots = torch.arange(ids.numel(), device=ids.device)
    capacity = round_up(len(slots) + min(len(slots), experts) * (multiple - 1), multiple)
    sorted_ids, order = ids.flatten().sort()
    edges = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=ids.device))
    padding = -edges.diff() % multiple
    rows = slots + (padding.cumsum(0) - padding)[sorted_ids]
    groups = ids.new_full((capacity,), -1).scatter(0, rows, sorted_ids).int()
    tokens = ids.new_zeros(capacity).scatter(0, rows, order // TOP_K)
    data, scales = _quantize(hidden)
    padded = data.view(torch.uint8)[tokens].view(data.dtype), scales[tokens].T.contiguous().T
    return padded, groups, torch.empty_like(rows).scatter(0, order, rows).view_as(ids)


def _gate(both: Tensor) -> _Fp8:
    data, scales = _quantize(_swiglu(both.float()))
    return data, scales.T.contiguous().T


def _combine(rows: Tensor, slot_rows: Tensor, weights: Tensor) -> Tensor:
    return (rows[slot_rows].float() * weights[..., None]).sum(1).bfloat16()


def with_glue(layer: Layer, multiple: int) -> Callable[[], Tensor]:
    """Two contiguous grouped GEMMs, and torch.compile for all else."""
    deep_gemm = import_deepgemm(layer.hidden.device)
    compile_ = torch.compile(fullgraph=True, dynamic=False)
    dispatch, gate, combine = compile_(_dispatch), compile_(_gate), compile_(_combine)

    def multiply(rows: _Fp8, index: int, groups: Tensor) -> Tensor:
        weights = layer.fp8[index]
        out = layer.hidden.new_empty(len(groups), weights.shape[1])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            rows, (weights.data, weights.scales), out, groups
        )
        return out

    def run() -> Tensor:
        deep_gemm.set_mk_alignment_for_contiguous_layout(multiple)
        rows, groups, slot_rows = dispatch(layer.hidden, layer.ids, layer.problem.experts, multiple)
        rows = gate(multiply(rows, 0, groups))
        return combine(multiply(rows, 1, groups), slot_rows, layer.weights)

    return run
