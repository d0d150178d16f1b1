"""One rank's shard of a weight, quantized into the bytes that FSDP2 gathers.

A packet is one matrix's codes and then its scales. FSDP2 therefore gathers a single tensor, and a
GEMM reads the result where it lies.
"""

import torch
from torch import Tensor

from ragtile._native import ROW_ALIGNMENT
from ragtile._ops.training import BothWays
from ragtile._tensor.distributed import local_part
from ragtile._tensor.formats import FORMATS, FP8_128X128, round_up
from ragtile._training.weight_cache import WeightCache

_CACHE_LINE = 128


def as_matrices(weight: Tensor, transposed: bool) -> Tensor:
    """`[G, N, K]`. A weight with more dimensions stacks its projections along N."""
    matrices = weight.flatten(1, -2)
    return matrices.mT if transposed else matrices


class PacketLayout:
    def __init__(self, rows: int, columns: int) -> None:
        self._rows, self._columns = rows, columns
        self._row_bytes = round_up(columns, ROW_ALIGNMENT)
        self._blocks = FORMATS[FP8_128X128].scale_shape((rows, columns), False)
        self._codes_end = rows * self._row_bytes
        self._scales_end = self._codes_end + 4 * self._blocks[0] * self._blocks[1]
        self.size = round_up(self._scales_end, _CACHE_LINE)

    def codes(self, packets: Tensor) -> Tensor:
        rows = torch.unflatten(packets[:, : self._codes_end], 1, (self._rows, self._row_bytes))
        return rows[..., : self._columns].view(torch.float8_e4m3fn)

    def scales(self, packets: Tensor) -> Tensor:
        scales = packets[:, self._codes_end : self._scales_end].view(torch.float32)
        return torch.unflatten(scales, 1, self._blocks)


class PacketCache(WeightCache):
    def __init__(self, parameter: Tensor, transposed: bool, count: int, dtype: torch.dtype) -> None:
        """Every rank sends `count` packets. `dtype` is the one that FSDP2 would have gathered."""
        # Rounding first gives the bits that the same model has without the FP8 gather.
        self._count, self._rounding = count, dtype
        self.__setstate__((parameter, transposed, False))

    @property
    def weight(self) -> Tensor:
        return as_matrices(local_part(self._source), self._transposed)

    def packets(self) -> Tensor:
        if own := len(self._copies.data):
            self._update()
            self._packet.scales(self._packets)[:own].copy_(self._copies.scales)
        return self._packets

    def _new_copies(self) -> BothWays:
        weight = self._values()
        own, rows, columns = weight.shape
        self._packet = PacketLayout(rows, columns)
        self._packets = weight.new_zeros(self._count, self._packet.size, dtype=torch.uint8)
        codes, scales = self._packet.codes(self._packets), self._packet.scales(self._packets)
        scales = scales.new_empty(own, *scales.shape[1:])
        return BothWays(codes[:own], scales, codes.new_empty(0), scales.new_empty(0))
