"""Expert layers of real models at every batch size, with weights in each format."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import ragtile
from ragtile._bench.problems.layers import POPULARITY_SIGMA
from ragtile._bench.problems.weights import (
    BF16,
    BLOCK_FP8,
    INT4,
    Weights,
    as_multiplied,
    random_weights,
    values_of,
)

MXFP4_BY_FP8 = "mxfp4-fp8"  # MXFP4 weights, which multiply block FP8 activations
W4A8 = "-w4a8"  # ends the name of 4-bit weights that multiply fp8_per_token
_FOUR_BITS = ("mxfp4", "nvfp4", *INT4)
_FORMATS = (BLOCK_FP8, *_FOUR_BITS, MXFP4_BY_FP8, *(name + W4A8 for name in _FOUR_BITS), BF16)
_GPT_OSS_CLAMP = 7.0
_GPT_OSS_GATING = {
    "activation": "quick_gelu",
    "clamp": _GPT_OSS_CLAMP,
    "up_offset": 1.0,
    "interleaved": True,
}


@dataclass(frozen=True)
class Model:
    name: str
    experts: int
    h: int
    i: int
    top_k: int
    # Biases, alternating gate and up rows, and a clamped SwiGLU. It is published in MXFP4 alone.
    gpt_oss: bool = False


SMALL = Model("small", 16, 256, 128, 4)
_CPU_MODELS = (SMALL, Model("small-gpt-oss", 8, 160, 96, 2, gpt_oss=True))
_GPU_MODELS = (
    Model("qwen30b", 128, 2048, 768, 8),
    Model("dsv3-tp8", 256, 7168, 256, 8),
    Model("dsv3-ep", 32, 7168, 2048, 8),
    Model("gpt-oss-20b", 32, 2880, 2880, 4, gpt_oss=True),
)


@dataclass(frozen=True)
class TokensProblem:
    model: Model
    format: str
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.model.name}-{self.format}-t{self.tokens}"

    @property
    def facts(self) -> dict[str, object]:
        model = self.model
        sizes = {"experts": model.experts, "h": model.h, "i": model.i, "top_k": model.top_k}
        return {"model": model.name, "format": self.format, "tokens": self.tokens, **sizes}

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.model.top_k * self.model.h * self.model.i

    def routings(self) -> list[Tensor]:
        """Each has its own log-normal popularity. They are the same in every format and run."""
        generator = torch.Generator().manual_seed(self.tokens)
        count = 16 if self.tokens <= 64 else 8
        logarithms = POPULARITY_SIGMA * torch.randn(count, self.model.experts, generator=generator)
        return [
            torch.multinomial(row.expand(self.tokens, -1), self.model.top_k, generator=generator)
            for row in logarithms.exp()
        ]


def tokens_problems(device: torch.device) -> list[TokensProblem]:
    """Problems with the same weights are consecutive."""
    on_cpu = device.type == "cpu"
    return [
        TokensProblem(model, format, tokens)
        for model in (_CPU_MODELS if on_cpu else _GPU_MODELS)
        for format in _FORMATS
        if format.startswith("mxfp4") or not model.gpt_oss
        for tokens in ((1, 16, 256) if on_cpu else (1, 4, 16, 64, 256, 1024, 4096))
    ]


class Experts:
    """One layer's weights, which serve every batch size."""

    def __init__(self, model: Model, format: str, device: torch.device) -> None:
        self.model, self.format = model, format
        self.stored = stored = format.partition("-")[0]
        self.is_w4a8 = format.endswith(W4A8)
        self.has_fp8_rows = format in (BLOCK_FP8, MXFP4_BY_FP8)
        self.gate_up = random_weights((model.experts, 2 * model.i, model.h), stored, device)
        self.down = random_weights((model.experts, model.h, model.i), stored, device)
        self.biases = {
            name: torch.randn(weights.shape[:2], dtype=torch.bfloat16, device=device) / 4
            for name, weights in (("gate_up_bias", self.gate_up), ("down_bias", self.down))
            if model.gpt_oss
        }
        # For `ragtile.moe`.
        self.options: dict[str, Any] = {**self.biases, **_GPT_OSS_GATING} if model.gpt_oss else {}
        if format == MXFP4_BY_FP8:
            self.options["activation_format"] = "fp8_1x128"
        elif self.is_w4a8:
            self.options["activation_format"] = "fp8_per_token"
        elif format == BF16:
            self.options["activation_format"] = "bfloat16"
        # What each peer has made of these weights, so that it converts them once.
        self.converted: dict[str, Any] = {}

    @property
    def bytes_each(self) -> int:
        total = self.gate_up.nbytes + self.down.nbytes
        return (total + sum(bias.nbytes for bias in self.biases.values())) // self.model.experts


class Batch:
    def __init__(self, experts: Experts, ids: Tensor) -> None:
        device = experts.down.device
        self.experts = experts
        self.hidden = torch.randn(len(ids), experts.model.h, dtype=torch.bfloat16, device=device)
        self.ids = ids.to(device, torch.int32)
        self.weights = torch.randn(ids.shape, device=device).softmax(1)
        self.live_experts = len(ids.unique())

    @property
    def least_bytes(self) -> int:
        """The inputs, the weights of the experts that have a token, and the output."""
        tokens = 2 * self.hidden.nbytes + self.ids.nbytes + self.weights.nbytes
        return tokens + self.live_experts * self.experts.bytes_each

    def moe(self, **changes: Any) -> Callable[[], Tensor]:
        """Our layer's call on this batch. `changes` replace the experts' options."""
        experts = self.experts
        operands = self.hidden, experts.gate_up, experts.down, self.ids, self.weights
        return functools.partial(ragtile.moe, *operands, **experts.options | changes)

    def reference(self) -> Tensor:
        """FP32 on the dequantized weights. Each product's input is rounded to block FP8 or BF16."""
        experts = self.experts
        slot_experts, slots = self.ids.flatten().long().sort()
        sizes = slot_experts.bincount(minlength=experts.model.experts).tolist()

        def product(rows: Tensor, weights: Weights, bias: str) -> Tensor:
            groups = as_multiplied(rows, experts.has_fp8_rows).split(sizes)
            pairs = zip(groups, values_of(weights), strict=True)
            result = torch.cat([group @ matrix.T for group, matrix in pairs if len(group)])
            return result + experts.biases[bias][slot_experts] if experts.biases else result

        tokens = slots // experts.model.top_k
        both = product(self.hidden[tokens], experts.gate_up, "gate_up_bias").bfloat16().float()
        rows = product(_gated(both, experts.model), experts.down, "down_bias")
        rows *= self.weights.flatten()[slots, None]
        return torch.zeros_like(self.hidden, dtype=torch.float32).index_add_(0, tokens, rows)


def _gated(both: Tensor, model: Model) -> Tensor:
    if model.gpt_oss:
        gate = both[:, 0::2].clamp(max=_GPT_OSS_CLAMP)
        up = both[:, 1::2].clamp(-_GPT_OSS_CLAMP, _GPT_OSS_CLAMP)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = both.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up
