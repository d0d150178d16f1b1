"""Sends each slot's row to the rank that has its expert, and back."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ragtile._native import ROW_ALIGNMENT
from ragtile._ops.rows import merge_runs, sort
from ragtile._tensor.formats import FORMATS, FP8_1X128, ceil_div, round_up


class Packets(NamedTuple):
    """Each row has some FP32 numbers after it, so that one collective carries both."""

    memory: Tensor
    width: int
    dtype: torch.dtype
    numbers_each: int

    @staticmethod
    def empty(like: Tensor, rows: int, width: int, dtype: torch.dtype, count: int) -> "Packets":
        size = round_up(width * dtype.itemsize, ROW_ALIGNMENT) + round_up(4 * count, ROW_ALIGNMENT)
        return Packets(like.new_empty(rows, size, dtype=torch.uint8), width, dtype, count)

    @staticmethod
    def empty_fp8(like: Tensor, rows: int, width: int) -> "Packets":
        """The numbers are the scales."""
        format = FORMATS[FP8_1X128]
        return Packets.empty(
            like, rows, width, format.data_dtype, ceil_div(width, format.block_columns)
        )

    @property
    def rows(self) -> Tensor:
        return self.memory.view(self.dtype)[:, : self.width]

    @property
    def numbers(self) -> Tensor:
        start = round_up(self.width * self.dtype.itemsize, ROW_ALIGNMENT) // 4
        return self.memory.view(torch.float32)[:, start : start + self.numbers_each]


class Route(NamedTuple):
    """How many rows go to each rank, and come from each."""

    sent: list[int]
    received: list[int]
    group: "dist.ProcessGroup | None"

    def reversed(self) -> "Route":
        return Route(self.received, self.sent, self.group)

    def exchange(self, rows: Tensor) -> Tensor:
        arrived = rows.new_empty(sum(self.received), rows.shape[1])
        dist.all_to_all_single(arrived, rows, self.received, self.sent, self.group)
        return arrived

    def deliver(self, packets: Packets) -> Packets:
        return packets._replace(memory=self.exchange(packets.memory))


def plan_exchange(
    ids: Tensor, local_experts: int, group: "dist.ProcessGroup | None"
) -> tuple[Route, Tensor, Tensor]:
    """Returns the route, the row that each slot is sent in, and the received rows' routing."""
    ranks = dist.get_world_size(group)
    ends, slot_rows = sort(ids, ranks * local_experts)
    sent = ends.diff(prepend=ends.new_zeros(1)).view(ranks, local_experts)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    # This is the only wait for the device. all_to_all_single takes its sizes from the host.
    sent_rows, received_rows = torch.stack([sent, received]).sum(2).tolist()
    routing = merge_runs(received, sum(received_rows))
    return Route(sent_rows, received_rows, group), slot_rows, routing
