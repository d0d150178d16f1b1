"""The grouped GEMM problems, and random operands for them."""

import itertools
import json
import random
from dataclasses import dataclass
from importlib import resources

import torch

import ragtile
from ragtile._tensor.formats import ceil_div


@dataclass(frozen=True)
class Problem:
    suite: str
    name: str
    n: int
    k: int
    sizes: list[int]

    @property
    def m(self) -> int:
        return sum(self.sizes)

    @property
    def spans(self) -> list[slice]:
        ends = itertools.accumulate(self.sizes)
        return [slice(end - size, end) for size, end in zip(self.sizes, ends, strict=True)]

    @property
    def facts(self) -> dict[str, object]:
        shape = {"m": self.m, "n": self.n, "k": self.k, "groups": len(self.sizes)}
        return {"suite": self.suite, **shape}

    def offsets(self, device: torch.device) -> torch.Tensor:
        return torch.tensor([span.stop for span in self.spans], dtype=torch.int32, device=device)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def least_bytes(self) -> int:
        """The rows, the weights of the groups that have any, their scales, and a BF16 output."""
        k_blocks = ceil_div(self.k, 128)
        weight = self.n * self.k + 4 * ceil_div(self.n, 128) * k_blocks
        return self.m * (self.k + 4 * k_blocks + 2 * self.n) + weight * sum(map(bool, self.sizes))


def uniform_sizes(rows: int, groups: int) -> list[int]:
    """Sizes drawn uniformly up to twice the mean, then scaled to add up to `rows`."""
    generator = random.Random(rows * 10_000 + groups)
    ends = list(itertools.accumulate(generator.random() for _ in range(groups)))
    edges = [0, *(round(rows * end / ends[-1]) for end in ends)]
    return [end - begin for begin, end in itertools.pairwise(edges)]


def workloads(device: torch.device) -> list[Problem]:
    if device.type == "cpu":
        return [
            Problem("prefill", "large-groups", 2048, 2048, [700, 310, 1024, 526]),
            Problem("batch", "mid-groups", 1536, 2048, uniform_sizes(1024, 16)),
            Problem("decode", "four-rows", 1536, 2048, [4] * 16),
        ]
    text = (resources.files(__package__) / "workloads.json").read_text()
    return [Problem(**entry) for entry in json.loads(text)]


def _drawn(suite: str, name: str, n: int, k: int, rows: int, groups: int) -> Problem:
    return Problem(suite, name, n, k, uniform_sizes(rows, groups))


def paper_sweep(device: torch.device) -> list[Problem]:
    """The experiment of arXiv 2508.16584; on a CPU, a small one of the same kind."""
    if device.type == "cpu":
        grid = itertools.product((1024, 2048), (512,), (512,), (4, 32))
    else:
        sides = (3072, 5120, 8192)
        grid = itertools.product((8192, 16384, 32768, 65536), sides, sides, (4, 8, 16, 32))
    return [_drawn("paper", f"m{m}-n{n}-k{k}-g{g}", n, k, m, g) for m, n, k, g in grid]


def unseen() -> list[Problem]:
    """Shapes that played no part in tuning the kernel. Keep it so."""
    shapes = {
        "square-2880-prefill": (2880, 2880, 16384, 128),
        "square-2880-decode": (2880, 2880, 128, 32),
        "512-groups-prefill": (1024, 2048, 81920, 512),
        "512-groups-decode": (2048, 512, 1280, 512),
        "mixtral-up": (28672, 4096, 8192, 8),
        "mixtral-down": (4096, 14336, 8192, 8),
        "narrow-shard": (384, 2048, 32768, 128),
        "wide-decode": (16384, 5120, 128, 16),
        "square-2048-prefill": (2048, 2048, 65536, 64),
        "mid-batch": (5120, 1536, 4096, 40),
    }
    return [_drawn("unseen", name, *shape) for name, shape in shapes.items()]


def edges() -> list[Problem]:
    """Growth, shapes that break the 16-byte rule, and very many tiny groups."""
    return [
        _drawn("growth", "rows-x1", 2048, 2048, 16384, 32),
        _drawn("growth", "rows-x10", 2048, 2048, 163840, 32),
        Problem("growth", "groups-512", 512, 1024, [8] * 512),
        Problem("growth", "groups-4096", 512, 1024, [8] * 4096),
        Problem("growth", "two-groups", 2048, 2048, [8, 8]),
        _drawn("alignment", "aligned", 2880, 2880, 16384, 32),
        _drawn("alignment", "odd-n", 2881, 2880, 16384, 32),
        _drawn("alignment", "odd-k", 2880, 2881, 16384, 32),
        *(Problem("tiny", f"tiny-{rows}", 256, 256, [rows] * 4096) for rows in (1, 15, 63, 127)),
    ]


class Operands:
    """Normal random values, which quantizing scales to fill the FP8 range."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem = problem
        groups = len(problem.sizes)
        self.x = torch.randn(problem.m, problem.k, dtype=torch.bfloat16, device=device)
        self.w = torch.randn(groups, problem.n, problem.k, dtype=torch.bfloat16, device=device)
        self.a = ragtile.quantize(self.x, "fp8_1x128")
        self.b = ragtile.quantize(self.w, "fp8_128x128")
        self.offs = problem.offsets(device)

    def reference(self) -> torch.Tensor:
        """Float64 on the dequantized operands, by PyTorch alone."""
        n, k = self.problem.n, self.problem.k
        result = self.x.new_empty(self.problem.m, n, dtype=torch.float32)
        for group, span in enumerate(self.problem.spans):
            if span.start == span.stop:
                continue
            row_scales = self.a.scales[span].repeat_interleave(128, 1)[:, :k]
            scales = self.b.scales[group].repeat_interleave(128, 0).repeat_interleave(128, 1)
            rows = self.a.data[span].double() * row_scales
            result[span] = rows @ (self.b.data[group].double() * scales[:n, :k]).T
        return result
