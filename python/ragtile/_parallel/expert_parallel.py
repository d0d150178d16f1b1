"""An expert layer whose experts are spread over the ranks of a process group.

An expert's rank runs the plans of `moe` on the rows that it receives, as tokens with one slot each.
The routing weights are applied where the tokens are, so that the sums keep their bits. In the
backward pass they travel with the rows, since the experts' gradients depend on them.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ragtile import _native
from ragtile._functional.experts import Experts, checked_call, wants_gradients
from ragtile._functional.gradients import unflattened
from ragtile._functional.grouped_linear import result_dtype
from ragtile._functional.moe_autograd import Training, restore, run_backward, saveable
from ragtile._ops.moe import ExpertOperands, Routing, empty_preactivations, run_layer
from ragtile._ops.operand import Operand, from_block_fp8, from_plain
from ragtile._ops.rows import combine, scatter
from ragtile._parallel.exchange import Packets, Route, plan_exchange
from ragtile._tensor.checks import check_first_derivative
from ragtile._tensor.formats import FP8_1X128, row_format
from ragtile._tensor.quantized import Quantized


class _Call:
    """One forward pass, whose tokens have been sent to their experts."""

    def __init__(
        self, experts: Experts, tokens: Tensor, ids: Tensor, group: "dist.ProcessGroup | None"
    ) -> None:
        count = experts.down_shape()[0]
        self.route, self.slot_rows, self.routing = plan_exchange(ids, count, group)
        self.rows = self._send(tokens, experts)

    def _send(self, tokens: Tensor, experts: Experts) -> Operand:
        shape, weights = (sum(self.route.sent), tokens.shape[1]), experts.gate_up
        if experts.is_bfloat16() or (
            isinstance(weights, Quantized)
            and row_format(weights.format, experts.settings.activation_format) != FP8_1X128
        ):
            rows = tokens.new_empty(shape, dtype=torch.bfloat16)
            scatter(from_plain(rows), tokens, self.slot_rows)
            return from_plain(self.route.exchange(rows))
        packets = Packets.empty_fp8(tokens, *shape)
        scatter(from_block_fp8(FP8_1X128, packets.rows, packets.numbers), tokens, self.slot_rows)
        packets = self.route.deliver(packets)
        return from_block_fp8(FP8_1X128, packets.rows, packets.numbers)

    def finish(
        self,
        experts: ExpertOperands,
        weights: Tensor,
        dtype: torch.dtype,
        preactivations: Tensor | None = None,
    ) -> Tensor:
        shape = sum(self.route.received), 1
        unread_ids, ones = (
            self.routing.new_zeros(1).expand(shape),
            weights.new_ones(1).expand(shape),
        )
        routing = unread_ids, ones, None, None, (self.routing, preactivations), True
        results = run_layer(_native.moe, torch.bfloat16, self.rows, experts, *routing)
        return combine(self.route.reversed().exchange(results), self.slot_rows, weights, dtype)


def _send_gradient(dy: Tensor, weights: Tensor, slot_rows: Tensor, route: Route) -> Packets:
    packets = Packets.empty(dy, sum(route.sent), dy.shape[1], dy.dtype, 1)
    scatter(from_plain(packets.rows), dy, slot_rows)
    scatter(from_plain(packets.numbers), weights.reshape(-1, 1), slot_rows.view(-1, 1))
    return route.deliver(packets)


class _ParallelLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        training: Training
        call: _Call
        training, call, dtype = rest[-3:]
        preactivations = empty_preactivations(training.operands.gate_up, sum(call.route.received))
        out: Tensor = call.finish(training.operands, weights, dtype, preactivations)
        training.save(ctx, call.rows, weights, call.routing, preactivations, call.slot_rows)
        ctx.route, ctx.hidden_dtype = call.route, hidden.dtype
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        saved, kept = restore(ctx)
        weights, slot_rows = saved.weights, saved.slot_rows
        assert slot_rows is not None
        wants_hidden, wants_weights = ctx.needs_input_grad[:2]
        received = _send_gradient(dy, weights, slot_rows, ctx.route)
        saved = saved._replace(weights=received.numbers)

        width = dy.shape[1] if wants_hidden else 0
        replies = Packets.empty(dy, len(received.memory), width, ctx.hidden_dtype, 1)
        d_hidden = replies.rows if wants_hidden else None
        d_weights = replies.numbers if wants_weights else None
        gradients = run_backward(ctx, saved, kept, received.rows, d_hidden, d_weights)
        if wants_hidden or wants_weights:
            replies = ctx.route.reversed().deliver(replies)
        if wants_hidden:
            d_hidden = combine(replies.rows, slot_rows, None, ctx.hidden_dtype)
        if wants_weights:
            d_weights = combine(replies.numbers, slot_rows.view(-1, 1), None, weights.dtype)
            d_weights = d_weights.view(weights.shape)
        return d_hidden, d_weights, *gradients, None, None, None


def parallel_moe(
    experts: Experts,
    hidden: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    group: "dist.ProcessGroup | None",
) -> Tensor:
    """`experts` are this rank's, and the ids count those of all ranks."""
    tokens, (ids, weights, _) = checked_call(experts, hidden, Routing(topk_ids, topk_weights, None))
    call, dtype = _Call(experts, tokens.detach(), ids, group), result_dtype(hidden)
    if not wants_gradients(tokens, weights, *experts.plain_tensors().values()):
        return call.finish(experts.operands(), weights, dtype).view(hidden.shape)
    weights = saveable(weights)
    training = Training.of(experts, tokens, weights)
    out: Tensor = _ParallelLayer.apply(tokens, weights, *training.leaves, training, call, dtype)
    return unflattened(out, hidden.shape)
