"""Tiny models with LoRA adapters from the real PEFT."""

import peft
import ragtile
import torch
import transformers
from checkpoints import convert
from ragtile.integrations import transformers as integration
from sweep import decoded_model
from tiny_models import tiny_model
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

STACKS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]


def lora_config(**changes):
    settings = {"r": 4, "lora_alpha": 8, "target_parameters": STACKS}
    return peft.LoraConfig(**settings | {"target_modules": ["q_proj", "o_proj"]} | changes)


def stock_model(folder, device):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map=device, experts_implementation="eager"
    )


def pair(folder, device, base, kind="qwen3_moe", options="", **changes):
    """A BF16 model on ragtile, and one with the same values on transformers alone.

    `base` is a format for `from_pretrained`, or `plain` or `stored_fp8` for experts that
    transformers holds.
    """
    source = folder / "source"
    tiny_model(kind, **changes).save_pretrained(source)
    if base not in ("plain", "stored_fp8"):
        convert(source, folder / "converted", base + options)
        ours = integration.from_pretrained(
            folder / "converted", dtype=torch.bfloat16, device_map=device
        )
        stock = decoded_model(type(ours), source, folder / "converted")
        if kind != "llama4_text":
            stock.set_experts_implementation("eager")
        return ours, stock.to(device, torch.bfloat16)
    integration.register()
    ours, stock = stock_model(source, device), stock_model(source, device)
    if base == "stored_fp8":
        _store_in_fp8(ours, stock)
    ours.set_experts_implementation("ragtile")
    return ours, stock


@torch.no_grad()
def _store_in_fp8(ours, stock):
    linear = [name for name, module in ours.named_modules() if type(module) is torch.nn.Linear]
    replace_with_fp8_linear(ours, linear, transformers.FineGrainedFP8Config(), pre_quantized=True)
    for fp8, plain in zip(all_experts(ours), all_experts(stock), strict=True):
        fp8.to_empty(device=plain.down_proj.device)
        for name in ("gate_up_proj", "down_proj"):
            q = ragtile.quantize(getattr(plain, name).detach(), "fp8_128x128")
            getattr(fp8, name).copy_(q.data)
            getattr(fp8, f"{name}_scale_inv").copy_(q.scales)
            getattr(plain, name).copy_(ragtile.dequantize(q))


def all_experts(model):
    """With their adapters, if they have any."""
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def adapter_weights(model):
    return {name: tensor for name, tensor in model.named_parameters() if "lora_" in name}


@torch.no_grad()
def randomize(model, std=0.03):
    """A new adapter is zero."""
    for weight in adapter_weights(model).values():
        weight.normal_(std=std)
    return model


def with_one_adapter(ours, stock, **changes):
    ours, stock = (peft.get_peft_model(model, lora_config(**changes)) for model in (ours, stock))
    loaded = ours.load_state_dict(adapter_weights(randomize(stock)), strict=False)
    assert not loaded.unexpected_keys
    return ours, stock


def routed_tokens(device, width=128):
    """Expert 2 of the four gets no token."""
    hidden = torch.randn(37, width, device=device, dtype=torch.bfloat16)
    weights, ids = torch.rand(37, 3, device=device).topk(2)
    return hidden, ids.where(ids != 2, 3), weights.bfloat16()


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
