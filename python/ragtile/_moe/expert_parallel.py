"""An expert layer whose experts are spread over the ranks of a process group."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ragtile._checks import check_first_derivative
from ragtile._formats import BFLOAT16, FORMATS, FP8_1X128, ceil_div, round_up, row_format
from ragtile._linear import result_dtype
from ragtile._moe.autograd import Combine
from ragtile._moe.experts import Experts, checked_call
from ragtile._moe.layer import run_experts
from ragtile._native import ROW_ALIGNMENT
from ragtile._ops.operand import from_quantized
from ragtile._ops.rows import combine, scatter, scatter_quantized_into, sort
from ragtile._quantize import dequantize
from ragtile._quantized import Quantized


class _Route(NamedTuple):
    """How many rows go to each rank, and come from each."""

    sent: list[int]
    received: list[int]
    group: "dist.ProcessGroup | None"

    def reversed(self) -> "_Route":
        return _Route(self.received, self.sent, self.group)

    def exchange(self, rows: Tensor) -> Tensor:
        arrived = rows.new_empty(sum(self.received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), self.received, self.sent, self.group)
        return arrived


def _scales_start(width: int) -> int:
    return round_up(width, ROW_ALIGNMENT)


def _scale_count(width: int) -> int:
    return ceil_div(width, FORMATS[FP8_1X128].block_columns)


def _unpacked(packets: Tensor, width: int) -> Quantized:
    """A packet is a row's codes and then its scales, so that one collective carries both."""
    scales = packets[:, _scales_start(width) :].view(torch.float32)[:, : _scale_count(width)]
    return Quantized(packets[:, :width].view(torch.float8_e4m3fn), scales, FP8_1X128)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, slot_rows: Tensor, route: _Route) -> Tensor:
        ctx.save_for_backward(slot_rows)
        ctx.route = route
        width = hidden.shape[1]
        size = _scales_start(width) + round_up(4 * _scale_count(width), ROW_ALIGNMENT)
        packets = hidden.new_empty(sum(route.sent), size, dtype=torch.uint8)
        scatter_quantized_into(from_quantized(_unpacked(packets, width)), hidden, slot_rows)
        # Values of this type quantize to the same bytes again. FP16 lacks the range for that.
        dtype = torch.bfloat16 if hidden.dtype == torch.bfloat16 else torch.float32
        return dequantize(_unpacked(route.exchange(packets), width), dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        check_first_derivative()
        rows = ctx.route.reversed().exchange(dy)
        return combine(rows, *ctx.saved_tensors, None, dy.dtype), None, None


class _Return(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return route.reversed().exchange(rows)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        check_first_derivative()
        return ctx.route.exchange(dy), None


def parallel_moe(
    experts: Experts,
    hidden: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    group: "dist.ProcessGroup | None",
) -> Tensor:
    """`experts` are this rank's, and the ids count those of all ranks."""
    tokens, ids, weights = checked_call(experts, hidden, topk_ids, topk_weights)
    count, ranks = experts.local_count(), dist.get_world_size(group)

    ends, slot_rows = sort(ids, ranks * count)
    sent = ends.diff(prepend=ends.new_zeros(1))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    # This is the only wait for the device. all_to_all_single takes its sizes from the host.
    sent_rows, received_rows = torch.stack([sent, received]).view(2, ranks, count).sum(2).tolist()
    route = _Route(sent_rows, received_rows, group)

    if (
        isinstance(experts.gate_up, Quantized)
        and row_format(experts.gate_up.format, experts.activation_format) == BFLOAT16
    ):
        rows = route.exchange(scatter(tokens, slot_rows, None, sum(route.sent), torch.bfloat16))
    else:
        rows = _Dispatch.apply(tokens, slot_rows, route)
    own_ids = torch.repeat_interleave(received, output_size=len(rows))[:, None] % count
    ones = torch.ones_like(own_ids, dtype=torch.float32)
    rows = _Return.apply(run_experts(experts, rows, own_ids, ones, torch.bfloat16), route)
    result: Tensor = Combine.apply(rows, weights, slot_rows, result_dtype(hidden))
    return result.view(hidden.shape)
