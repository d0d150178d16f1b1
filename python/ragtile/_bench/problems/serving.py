"""Whole models with random weights, and the work that an engine does with them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import ragtile

DECODE_BATCHES = (1, 4, 16, 64, 256)
PREFILL_LENGTH = 1024

Checkpoint = Iterator[tuple[str, Tensor]]

_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)],
    },
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "intermediate_size": 2880,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
_TINY = _GPT_OSS | {
    "vocab_size": 128,
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "intermediate_size": 128,
    "num_experts_per_tok": 2,
}


def _normal(*shape: int) -> Tensor:
    """A matrix like this keeps the size of what it multiplies."""
    return torch.randn(shape, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def _ones(size: int) -> Tensor:
    return torch.ones(size, dtype=torch.bfloat16)


def _block_fp8(name: str, q: ragtile.Quantized) -> Checkpoint:
    yield f"{name}.weight", q.data
    yield f"{name}.weight_scale_inv", q.scales


def _attention(config: dict[str, Any]) -> Checkpoint:
    h, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    yield "self_attn.q_proj", _normal(queries, h)
    yield "self_attn.k_proj", _normal(keys, h)
    yield "self_attn.v_proj", _normal(keys, h)
    # Random attention gives all tokens much the same result, and so would route them alike.
    yield "self_attn.o_proj", _normal(h, queries) / 16


def _qwen_layer(config: dict[str, Any]) -> Checkpoint:
    experts, h, i = config["num_experts"], config["hidden_size"], config["moe_intermediate_size"]
    for name, weight in _attention(config):
        yield from _block_fp8(name, ragtile.quantize(weight, "fp8_128x128"))
    yield "self_attn.q_norm.weight", _ones(config["head_dim"])
    yield "self_attn.k_norm.weight", _ones(config["head_dim"])
    yield "mlp.gate.weight", _normal(experts, h)
    for name, shape in {"gate": (i, h), "up": (i, h), "down": (h, i)}.items():
        stack = ragtile.quantize(_normal(experts, *shape) * 0.75, "fp8_128x128")
        for expert in range(experts):
            yield from _block_fp8(f"mlp.experts.{expert}.{name}_proj", stack[expert])


def _gpt_oss_layer(config: dict[str, Any]) -> Checkpoint:
    experts, h, i = config["num_local_experts"], config["hidden_size"], config["intermediate_size"]
    for name, weight in (*_attention(config), ("mlp.router", _normal(experts, h))):
        yield f"{name}.weight", weight
        yield f"{name}.bias", _normal(len(weight)) / 16
    yield "self_attn.sinks", _ones(config["num_attention_heads"])
    for name, (n, k) in {"gate_up": (2 * i, h), "down": (h, i)}.items():
        stack = ragtile.quantize(_normal(experts, n, k) * 0.5, "mxfp4")
        yield f"mlp.experts.{name}_proj_blocks", stack.data.view(experts, n, -1, 16)
        yield f"mlp.experts.{name}_proj_scales", stack.scales.view(torch.uint8)
        yield f"mlp.experts.{name}_proj_bias", _normal(experts, n)


@dataclass(frozen=True)
class Model:
    name: str
    config: dict[str, Any] = field(compare=False)

    def checkpoint(self) -> Checkpoint:
        """The same tensors in every process, on the default device, under their published names."""
        torch.manual_seed(0)
        words, h = self.config["vocab_size"], self.config["hidden_size"]
        yield "model.embed_tokens.weight", _normal(words, h) * h**0.5
        make_layer = _gpt_oss_layer if self.config["model_type"] == "gpt_oss" else _qwen_layer
        for layer in range(self.config["num_hidden_layers"]):
            for name, tensor in make_layer(self.config):
                yield f"model.layers.{layer}.{name}", tensor
            yield f"model.layers.{layer}.input_layernorm.weight", _ones(h)
            yield f"model.layers.{layer}.post_attention_layernorm.weight", _ones(h)
        yield "model.norm.weight", _ones(h)
        yield "lm_head.weight", _normal(words, h)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        generator = torch.Generator().manual_seed(count)
        words = self.config["vocab_size"]
        return torch.randint(words, (count, length), generator=generator).tolist()


@dataclass(frozen=True)
class Workload:
    model: Model
    phase: str  # "decode" or "prefill"
    requests: int
    length: int  # of a prompt

    @property
    def name(self) -> str:
        return f"{self.model.name}-{self.phase}-{self.requests}"


def workloads(device: torch.device) -> list[Workload]:
    if device.type != "cuda":
        tiny = Model("tiny", _TINY)
        return [Workload(tiny, "decode", 1, 16), Workload(tiny, "prefill", 2, 32)]
    return [
        workload
        for model in (Model("qwen30b", _QWEN), Model("gpt-oss-20b", _GPT_OSS))
        for workload in (
            *(Workload(model, "decode", batch, 16) for batch in DECODE_BATCHES),
            Workload(model, "prefill", 32, PREFILL_LENGTH),
        )
    ]
