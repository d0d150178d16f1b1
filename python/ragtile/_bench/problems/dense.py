"""Ungrouped products with the shapes of real attention projections."""

from dataclasses import dataclass

import torch
from torch import Tensor

import ragtile
from ragtile._bench.harness.timing import input_sets
from ragtile._bench.problems.weights import (
    BF16,
    BLOCK_FP8,
    INT4,
    Weights,
    as_multiplied,
    random_weights,
    values_of,
)

# A "gemm" starts from quantized rows, and a "linear" from BF16 ones.
_KINDS = ((BLOCK_FP8, "gemm"), *((f, "linear") for f in (BLOCK_FP8, "nvfp4", *INT4, BF16)))
_GPU_SHAPES = ((4096, 4096), (2112, 7168), (7168, 2048), (24576, 1536))


@dataclass(frozen=True)
class DenseProblem:
    n: int
    k: int
    format: str
    call: str
    m: int

    @property
    def kind(self) -> str:
        return f"{self.format}-{self.call}"

    @property
    def name(self) -> str:
        return f"{self.n}x{self.k}-{self.kind}-m{self.m}"

    @property
    def facts(self) -> dict[str, object]:
        return {**vars(self), "kind": self.kind, "shape": f"{self.n} x {self.k}"}

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def weights(self, device: torch.device) -> list[Weights]:
        """Enough of them to exceed the cache, however few the rows are."""
        first = random_weights((self.n, self.k), self.format, device)
        others = range(input_sets(first.nbytes, device) - 1)
        return [first, *(random_weights((self.n, self.k), self.format, device) for _ in others)]


def dense_problems(device: torch.device) -> list[DenseProblem]:
    """Problems with the same weights are consecutive."""
    on_cpu = device.type == "cpu"
    return [
        DenseProblem(*shape, *kind, m)
        for shape in (((512, 256),) if on_cpu else _GPU_SHAPES)
        for kind in _KINDS
        for m in ((1, 64) if on_cpu else (1, 16, 64, 256, 4096))
    ]


class DenseOperands:
    def __init__(self, problem: DenseProblem, weight: Weights) -> None:
        self.problem, self.weight = problem, weight
        self.x = torch.randn(problem.m, problem.k, dtype=torch.bfloat16, device=weight.device)
        self.a = ragtile.quantize(self.x, "fp8_1x128")

    @property
    def least_bytes(self) -> int:
        rows = self.a.nbytes if self.problem.call == "gemm" else self.x.nbytes
        return rows + self.weight.nbytes + 2 * self.problem.m * self.problem.n

    def reference(self) -> Tensor:
        return as_multiplied(self.x, self.problem.format == BLOCK_FP8) @ values_of(self.weight).T
