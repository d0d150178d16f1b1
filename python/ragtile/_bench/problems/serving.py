"""Whole models with random weights, and the work that an engine does with them."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

DECODE_BATCHES = (1, 4, 16, 64, 256)
LONG_PROMPT = 1024
_SHORT_PROMPT = 16
_CACHED_TOKENS = 20 * LONG_PROMPT

_BLOCK_FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)],
    }
}
_NVFP4 = {
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ["lm_head", "*self_attn*", "*mlp.gate"],
    }
}
QWEN = {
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
}
_GLM_AIR = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "vocab_size": 151552,
    "num_hidden_layers": 5,  # of 46
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 0,
    "hidden_size": 4096,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 8,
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


@dataclass(frozen=True)
class Offload:
    """The experts are on the host, but for `pool_bytes` of them."""

    expert_bytes: int
    pool_bytes: int
    # For PyTorch on the GPU, once the weights are loaded. Only ragtile runs such a model.
    limit_bytes: int | None = None


@dataclass(frozen=True)
class Model:
    name: str
    config: dict[str, Any] = field(compare=False)
    weight_bytes: float  # about
    batch_invariant: bool = False
    offload: Offload | None = None
    fp8_activations: bool = False  # for ragtile alone
    stock_experts: str = "auto"  # vLLM's `moe_backend`

    @property
    def cache_bytes(self) -> int:
        """For the keys and values of the largest workload, in BF16."""
        sizes = ("num_hidden_layers", "num_key_value_heads", "head_dim")
        return 2 * 2 * _CACHED_TOKENS * math.prod(int(self.config[size]) for size in sizes)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        generator = torch.Generator().manual_seed(count)
        words = self.config["vocab_size"]
        return torch.randint(words, (count, length), generator=generator).tolist()


# Some have fewer layers than the published models, so that several engines fit on an H100.
_SHORT_QWEN = QWEN | {"num_hidden_layers": 10}
_GPU_MODELS = (
    Model("qwen30b", QWEN | _BLOCK_FP8, 31.2e9),
    Model("gpt-oss-20b", _GPT_OSS, 14.5e9),
    Model("glm-air", _GLM_AIR | _BLOCK_FP8, 14.2e9),
    Model("qwen30b-bf16", QWEN | {"num_hidden_layers": 20}, 26.2e9),
    Model("qwen30b-bf16-invariant", _SHORT_QWEN, 13.7e9, batch_invariant=True),
)
# Only their prefill is timed. Later releases of vLLM choose Humming for NVFP4 by themselves.
_W4A8_MODELS = (
    Model("w4a8-oss", _GPT_OSS, 14.5e9, fp8_activations=True),
    Model("w4a8-qwen", _SHORT_QWEN | _NVFP4, 5.1e9, fp8_activations=True, stock_experts="humming"),
)
_QWEN_EXPERTS = 48 * 128 * 3 * 768 * 2048
_GPT_OSS_120B = _GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128}
_GPT_OSS_EXPERTS = 36 * 128 * 3 * 2880 * 2880 * 17 // 32
# Their names contain none of the others', which `--match` would then find.
_OFFLOADED_MODELS = (
    Model(
        "offload-qwen",
        QWEN | _BLOCK_FP8,
        31.2e9,
        offload=Offload(_QWEN_EXPERTS, _QWEN_EXPERTS // 4),
    ),
    # The limit leaves a gigabyte of 24 to CUDA itself.
    Model(
        "offload-oss-120b",
        _GPT_OSS_120B,
        65.3e9,
        offload=Offload(_GPT_OSS_EXPERTS, 14 * 10**9, 23 * 10**9),
    ),
)


@dataclass(frozen=True)
class Workload:
    model: Model
    phase: str  # "decode", "long-decode" or "prefill"; if offloaded, "local" or "uniform" decode
    requests: int
    length: int  # of a prompt

    @property
    def name(self) -> str:
        return f"{self.model.name}-{self.phase}-{self.requests}"

    def prompts(self) -> list[list[int]]:
        return self.model.prompts(self.requests, self.length)


def offloaded_workloads(model: Model, prompt: int = LONG_PROMPT) -> list[Workload]:
    """A decoding prompt is one token, so that it follows the forced routing too."""
    decoding = (Workload(model, phase, 1, 1) for phase in ("local", "uniform"))
    return [*decoding, Workload(model, "prefill", 8, prompt)]


def workloads(device: torch.device) -> list[Workload]:
    """Those of one model are consecutive."""
    if device.type != "cuda":
        tiny = Model("tiny", _TINY, 2e6)
        return [Workload(tiny, "decode", 1, _SHORT_PROMPT), Workload(tiny, "prefill", 2, 32)]
    whole = [
        workload
        for model in _GPU_MODELS
        for workload in (
            *(Workload(model, "decode", batch, _SHORT_PROMPT) for batch in DECODE_BATCHES),
            *(Workload(model, "long-decode", batch, LONG_PROMPT) for batch in (1, 16)),
            Workload(model, "prefill", 32, LONG_PROMPT),
        )
    ]
    prefills = [Workload(model, "prefill", 32, LONG_PROMPT) for model in _W4A8_MODELS]
    offloaded = [workload for model in _OFFLOADED_MODELS for workload in offloaded_workloads(model)]
    return whole + prefills + offloaded
