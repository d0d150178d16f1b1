"""The problems of training a grouped linear, and random inputs for them."""

import functools

import torch
from torch import Tensor

from ragtile._bench.problems.grouped import Problem, uniform_sizes, workloads

# The references are the unquantized products.
FP8_ERROR = 0.05


def training_problems(device: torch.device) -> list[Problem]:
    if device.type == "cpu":
        return [Problem("training", "small-groups", 512, 768, uniform_sizes(1024, 4))]
    return [p for p in workloads(device) if p.name == "paper-example" or p.name.endswith("-32k")]


class TrainingInputs:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.spans = problem.spans
        self.x, self.dy = normal(problem.m, problem.k), normal(problem.m, problem.n)
        self.weight = normal(len(self.spans), problem.n, problem.k)
        self.offs = problem.offsets(device)

    def references(self) -> list[Tensor]:
        """The output, the input's gradient and the weight's."""
        x, dy = self.x.float(), self.dy.float()
        groups = list(zip(self.spans, self.weight, strict=True))
        return [
            torch.cat([x[span] @ weight.float().T for span, weight in groups]),
            torch.cat([dy[span] @ weight.float() for span, weight in groups]),
            torch.stack([dy[span].T @ x[span] for span in self.spans]),
        ]
