"""Random weights for a model's configuration, under their published names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import ragtile

Checkpoint = Iterator[tuple[str, Tensor]]


def _normal(*shape: int) -> Tensor:
    """A matrix like this keeps the size of what it multiplies."""
    return torch.randn(shape, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def _ones(size: int) -> Tensor:
    return torch.ones(size, dtype=torch.bfloat16)


def _linears(config: dict[str, Any], names: list[str], stack: Tensor) -> Checkpoint:
    """One matrix of the stack for each name, as the model's marker has it."""
    parts = {"weight": stack}
    method = config.get("quantization_config", {}).get("quant_method")
    if method == "fp8":
        q = ragtile.quantize(stack, "fp8_128x128")
        parts = {"weight": q.data, "weight_scale_inv": q.scales}
    elif method == "modelopt" and "experts" in names[0]:
        # vLLM gives an expert's gate and up one global scale, so it must not depend on the values.
        scales = torch.full((len(names),), stack.shape[-1] ** -0.5 / 448, dtype=torch.float32)
        q = ragtile.quantize(stack, "nvfp4", global_scale=scales)
        parts = {"weight": q.data, "weight_scale": q.scales, "weight_scale_2": scales}
        parts["input_scale"] = torch.ones_like(scales)
    for part, tensors in parts.items():
        yield from zip((f"{name}.{part}" for name in names), tensors, strict=True)


def _mlps(config: dict[str, Any], names: list[str]) -> Checkpoint:
    h, i = config["hidden_size"], config["moe_intermediate_size"]
    for part, shape in {"gate": (i, h), "up": (i, h), "down": (h, i)}.items():
        layers = [f"mlp.{name}.{part}_proj" for name in names]
        yield from _linears(config, layers, _normal(len(names), *shape).mul_(0.75))


def _attention(config: dict[str, Any]) -> Checkpoint:
    h, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    yield "self_attn.q_proj", _normal(queries, h)
    yield "self_attn.k_proj", _normal(keys, h)
    yield "self_attn.v_proj", _normal(keys, h)
    # Random attention gives all tokens much the same result, and so would route them alike.
    yield "self_attn.o_proj", _normal(h, queries) / 16


def _qwen_layer(config: dict[str, Any]) -> Checkpoint:
    for name, weight in _attention(config):
        yield from _linears(config, [name], weight[None])
    yield "self_attn.q_norm.weight", _ones(config["head_dim"])
    yield "self_attn.k_norm.weight", _ones(config["head_dim"])
    yield "mlp.gate.weight", _normal(config["num_experts"], config["hidden_size"])
    yield from _mlps(config, [f"experts.{expert}" for expert in range(config["num_experts"])])


def _glm_layer(config: dict[str, Any]) -> Checkpoint:
    experts = config["n_routed_experts"]
    for name, weight in _attention(config):
        yield from _linears(config, [name], weight[None])
        if name != "self_attn.o_proj":
            yield f"{name}.bias", _normal(len(weight)) / 16
    yield "mlp.gate.weight", _normal(experts, config["hidden_size"])
    yield "mlp.gate.e_score_correction_bias", _normal(experts).float() / 16
    yield from _mlps(config, ["shared_experts"])
    yield from _mlps(config, [f"experts.{expert}" for expert in range(experts)])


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


_LAYERS = {"qwen3_moe": _qwen_layer, "glm4_moe": _glm_layer, "gpt_oss": _gpt_oss_layer}


def random_checkpoint(config: dict[str, Any]) -> Checkpoint:
    """The same tensors in every process, on the default device."""
    torch.manual_seed(0)
    words, h = config["vocab_size"], config["hidden_size"]
    yield "model.embed_tokens.weight", _normal(words, h) * h**0.5
    for layer in range(config["num_hidden_layers"]):
        for name, tensor in _LAYERS[config["model_type"]](config):
            yield f"model.layers.{layer}.{name}", tensor
        yield f"model.layers.{layer}.input_layernorm.weight", _ones(h)
        yield f"model.layers.{layer}.post_attention_layernorm.weight", _ones(h)
    yield "model.norm.weight", _ones(h)
    yield "lm_head.weight", _normal(words, h)
