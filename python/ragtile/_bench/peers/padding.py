"""What other libraries need before a grouped GEMM: each group padded to a multiple of 64 or 128."""

import itertools

import torch

from ragtile._bench.problems.grouped import Operands
from ragtile._tensor.formats import empty_aligned, round_up


class Padding:
    """The row maps are made beforehand and never timed, which favours the padded side."""

    def __init__(self, operands: Operands, padded_sizes: list[int]) -> None:
        device = operands.offs.device
        ends = list(itertools.accumulate(padded_sizes))
        sizes = torch.tensor(operands.problem.sizes, device=device)
        self._a = operands.a
        self.offs = torch.tensor(ends, dtype=torch.int32, device=device)
        shifts = self.offs - torch.tensor(padded_sizes, device=device) - (operands.offs - sizes)
        rows = torch.arange(operands.problem.m, device=device)
        groups = torch.repeat_interleave(sizes)
        self.targets = rows + shifts[groups]
        self._sources = self.offs.new_full((ends[-1],), -1).index_put((self.targets,), rows.int())
        self.groups = torch.full_like(self._sources, -1).index_put((self.targets,), groups.int())

    @classmethod
    def to_multiple(cls, operands: Operands, multiple: int) -> "Padding":
        return cls(operands, [round_up(size, multiple) for size in operands.problem.sizes])

    def pad(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The data and its scales, the latter column-major. On a GPU this is one launch."""
        rows, a = len(self._sources), self._a
        data = empty_aligned((rows, a.shape[1]), a.data.dtype, a.device)
        scales = a.scales.new_empty(a.scales.shape[1], rows).T
        if a.device.type == "cuda":
            from ragtile._bench.peers.padding_kernel import pad_rows  # only CUDA builds have Triton

            pad_rows(a.data, a.scales, self._sources, data, scales)
        else:
            data.view(torch.uint8).zero_()[self.targets] = a.data.view(torch.uint8)
            scales.zero_()[self.targets] = a.scales
        return data, scales
