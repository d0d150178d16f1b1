"""Whole jobs in transformers, on models with random weights."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ragtile._bench.problems.serving import QWEN


@dataclass(frozen=True)
class Model:
    name: str
    config: dict[str, Any] = field(compare=False)
    sequence: int  # the tokens in a row of a training batch


# With four of its 48 layers, the vocabulary shrinks too, or the head would be most of a step.
_QWEN = QWEN | {"vocab_size": 8192, "num_hidden_layers": 4}
_GRANITE = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "intermediate_size": 512,
    "num_experts_per_tok": 8,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "tie_word_embeddings": True,
}
_TINY = _QWEN | {
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts": 4,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 2,
}
_GPU_MODELS = (Model("qwen30b", _QWEN, 2048), Model("granite-1b", _GRANITE, 2048))
_CPU_MODELS = (Model("tiny", _TINY, 16),)
_KINDS = ("convert", "load-format", "load-folder", "generate", "generate-static")
_TRAINING_KINDS = ("lora", "train")


@dataclass(frozen=True)
class Job:
    model: Model
    kind: str
    rows: int = 0  # in a training batch

    @property
    def name(self) -> str:
        tokens = f"-{self.rows * self.model.sequence}" if self.rows else ""
        return f"{self.model.name}-{self.kind}{tokens}"


def jobs(device: torch.device) -> list[Job]:
    """Those of one model are consecutive."""
    return [
        job
        for model in (_GPU_MODELS if device.type == "cuda" else _CPU_MODELS)
        for job in (
            *(Job(model, kind) for kind in _KINDS),
            *(Job(model, kind, rows) for kind in _TRAINING_KINDS for rows in (1, 8)),
        )
    ]
