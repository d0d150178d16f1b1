"""The expert layer problems, and random inputs for them."""

from dataclasses import dataclass

import torch
from torch import Tensor

import ragtile

TOP_K = 8
POPULARITY_SIGMA = 0.6


@dataclass(frozen=True)
class LayerProblem:
    model: str
    experts: int
    h: int
    i: int
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.model}-{self.tokens}"

    @property
    def least_bytes(self) -> int:
        return min(self.experts, self.tokens * TOP_K) * 3 * self.h * self.i


def layer_problems(device: torch.device) -> list[LayerProblem]:
    if device.type == "cpu":
        return [LayerProblem("small", 16, 256, 256, tokens) for tokens in (4, 256)]
    return [
        *(LayerProblem("qwen30b", 128, 2048, 768, tokens) for tokens in (1, 64, 4096, 16384)),
        *(LayerProblem("dsv3", 32, 7168, 2048, tokens) for tokens in (32, 4096, 16384)),
        *(LayerProblem("dsv3-tp8", 256, 7168, 256, tokens) for tokens in (4096, 16384)),
    ]


class Layer:
    """Normal random values, and experts of log-normal popularity."""

    def __init__(self, problem: LayerProblem, device: torch.device) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device)

        self.problem = problem
        self.hidden, self.dy = normal(problem.tokens, problem.h), normal(problem.tokens, problem.h)
        self.gate_up = normal(problem.experts, 2 * problem.i, problem.h).div_(problem.h**0.5)
        self.down = normal(problem.experts, problem.h, problem.i).div_(problem.i**0.5)
        self.fp8 = [ragtile.quantize(weight, "fp8_128x128") for weight in (self.gate_up, self.down)]
        popularity = torch.randn(problem.experts, device=device).mul(POPULARITY_SIGMA).exp()
        self.ids = torch.multinomial(popularity.expand(problem.tokens, -1), TOP_K)
        self.weights = normal(problem.tokens, TOP_K).softmax(1)

    def leaves(self, frozen: bool = False) -> list[Tensor]:
        """With `frozen`, the experts' weights need no gradient."""
        hidden, weights = (t.detach().requires_grad_() for t in (self.hidden, self.weights))
        gate_up, down = (t.detach().requires_grad_(not frozen) for t in (self.gate_up, self.down))
        return [hidden, gate_up, down, weights]

    def references(self, with_gradients: bool) -> list[Tensor]:
        """In FP32: the result, and the gradients of `hidden` and of each expert's weights."""
        leaves = self.leaves()[:3]
        with torch.set_grad_enabled(with_gradients):
            hidden = leaves[0].float()
            result = torch.zeros_like(hidden)
            for expert, (gate_up, down) in enumerate(zip(*leaves[1:], strict=True)):
                tokens, choices = (self.ids == expert).nonzero(as_tuple=True)
                gate, up = (hidden[tokens] @ gate_up.float().T).chunk(2, 1)
                rows = (torch.nn.functional.silu(gate) * up) @ down.float().T
                result.index_add_(0, tokens, rows * self.weights[tokens, choices, None])
        gradients = torch.autograd.grad(result, leaves, self.dy.float()) if with_gradients else ()
        return [result.detach(), *(gradient.float().flatten(1) for gradient in gradients)]
