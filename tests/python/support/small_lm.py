"""A small language model of transformers, and a text that it can learn."""

import torch
import transformers
from ragtile.integrations import transformers as integration

LAYERS, EXPERTS, VOCABULARY = 2, 4, 64
STACKS = 2 * LAYERS
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 136,
    "moe_intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "initializer_range": 0.05,
    "use_cache": False,
}


def small_lm(implementation="ragtile", kind="qwen3_moe", experts=EXPERTS):
    integration.register()
    torch.manual_seed(0)
    count = {"num_experts" if kind == "qwen3_moe" else "num_local_experts": experts}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **count)
    return transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )


def texts(count, seed=0):
    """Each counts in steps of one to three."""
    generator = torch.Generator().manual_seed(seed)
    start = torch.randint(VOCABULARY, (count, 1), generator=generator)
    step = torch.randint(1, 4, (count, 1), generator=generator)
    return (start + step * torch.arange(16)) % VOCABULARY


def samples(count, seed=0):
    return [{"input_ids": text, "labels": text} for text in texts(count, seed)]
