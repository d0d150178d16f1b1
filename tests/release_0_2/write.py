"""Wrote the folder `files` with ragtile 0.2.0 (commit 5aca658), on a CPU.

PyTorch was 2.16 and transformers 5.27.1. Those files stand for what users have stored, so they are
never written again. The command was:

    PYTHONPATH=tests/python python tests/release_0_2/write.py
"""

import contextlib
import copy
import json
import sys
from pathlib import Path

import ragtile
import ranks
import releases
import torch
import transformers
from ragtile.integrations import transformers as integration
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict as states

EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 2, 33, 9, 12
# None of these is the default, so that a pickle which loses one gives another result.
LAYER_OPTIONS = {"activation": "gelu", "clamp": 1.5, "up_offset": 1.0, "interleaved": True}
LAYERS = {
    "plain": (None, LAYER_OPTIONS),
    "cached": (None, LAYER_OPTIONS),
    "automatic": (None, LAYER_OPTIONS),
    "ungated": (None, {"activation": "relu2", "gated": False}),
    "mxfp4 by fp8": ({"format": "mxfp4"}, LAYER_OPTIONS | {"activation_format": "fp8_1x128"}),
    "nvfp4": ({"format": "nvfp4", "nibble_order": "high_first"}, LAYER_OPTIONS),
}
TEXT = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts_per_tok": 2}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "intermediate_size": 32}
# Experts that are stored one by one, as stacks, as transposed stacks, and outside the interface.
MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 32},
    "granitemoe": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 32},
    "llama4_text": {"num_local_experts": EXPERTS, "head_dim": 32, "intermediate_size_mlp": 32},
}
LOADED = [
    ("qwen3_moe", "nvfp4"),
    ("qwen3_moe", "fp8_128x128"),
    ("granitemoe", "nvfp4"),
    ("granitemoe", "fp8_128x128"),
    ("gpt_oss", "mxfp4"),
    ("llama4_text", "mxfp8"),
]


def uneven(*shape):
    """Rows of different sizes, so that a scale in the wrong place shows."""
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1).add(0.1)).bfloat16()


def case(call, inputs, **stored):
    return {"inputs": inputs, "output": call(*inputs).detach(), **stored}


def shared_scales(*leading):
    def fp8(x, dimensions):
        scales = x.float().abs().amax(dimensions, keepdim=True) / 448
        return ragtile.Quantized((x / scales).to(torch.float8_e4m3fn), scales, "fp8_1x128")

    halves = [ragtile.quantize(uneven(*leading, 2, 131), "nvfp4") for _ in range(2)]
    return {
        "per channel": fp8(uneven(*leading, 4, 131), -1),
        "per tensor": fp8(uneven(*leading, 4, 131), (-2, -1)),
        "a global scale for each row": ragtile.cat(halves),
    }


def write_quantized():
    tensors = shared_scales(2)
    tensors["searched"] = ragtile.quantize(uneven(2, 3, 131), "nvfp4", method="search")
    torch.save(tensors, "quantized.pt")
    described = json.dumps(releases.describe_values(tensors), indent=1)
    Path("quantized.json").write_text(described + "\n")


def write_quantized_linears():
    formats = ("fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4")
    weights = {format: ragtile.quantize(uneven(4, 131), format) for format in formats}
    cases = {}
    for name, weight in (weights | shared_scales()).items():
        module = ragtile.nn.QuantizedLinear(weight, uneven(4))
        stored = {"module": module, "state": module.state_dict(), "weight": copy.deepcopy(weight)}
        cases[name] = case(module, (uneven(TOKENS, 131),), **stored)
    torch.save(cases, "quantized_linear.pt")


def grouped_inputs():
    return uneven(TOKENS, HIDDEN), torch.tensor([5, TOKENS], dtype=torch.int32)


def routed_inputs(hidden_size):
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(2)
    return torch.randn(TOKENS, hidden_size).bfloat16(), ids, weights


def write_grouped_linears():
    cases = {}
    for name in ("cached", "automatic", "gathered"):
        module = ragtile.nn.GroupedLinear(EXPERTS, HIDDEN, INTERMEDIATE, dtype=torch.bfloat16)
        if name == "gathered":
            ragtile.nn.gather_in_fp8(module, "weight")
        else:
            module.cache_weights(automatic=name == "automatic")
        cases[name] = case(module, grouped_inputs(), module=module, state=module.state_dict())
    torch.save(cases, "grouped_linear.pt")


def expert_parallel(name, **placement):
    encoding, options = LAYERS[name]
    gate_up = uneven(EXPERTS, INTERMEDIATE * (1 + options.get("gated", True)), HIDDEN) / 2
    down = uneven(EXPERTS, HIDDEN, INTERMEDIATE)
    biases = {"gate_up_bias": uneven(*gate_up.shape[:2]), "down_bias": uneven(*down.shape[:2])}
    if encoding:
        gate_up, down = (ragtile.quantize(weights, **encoding) for weights in (gate_up, down))
    module = ragtile.nn.ExpertParallel(gate_up, down, **biases, **options, **placement)
    if name in ("cached", "automatic"):
        module.cache_weights(automatic=name == "automatic")
    return module


def layer_case(name, module):
    encoding, options = LAYERS[name]
    stored = {"state": module.state_dict(), "encoding": encoding, "options": options}
    return case(module, routed_inputs(HIDDEN), module=module, **stored)


def write_expert_parallel(kind):
    """Each rank's modules and states, and one distributed checkpoint that has moments too."""
    rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
    placement = {"mesh": ranks.world_mesh()} if kind == "mesh" else {}
    names = LAYERS if count == 1 else ("plain", "nvfp4")
    modules = {name: expert_parallel(name, **placement) for name in names}
    moments = {}
    if count > 1:
        optimizer = torch.optim.AdamW(modules["plain"].parameters())
        modules["plain"](*routed_inputs(HIDDEN)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        options = states.StateDictOptions(flatten_optimizer_state_dict=kind == "group")
        moments = states.get_optimizer_state_dict(modules["plain"], optimizer, options=options)
    cases = {name: layer_case(name, module) for name, module in modules.items()}
    torch.save(cases, f"expert_parallel_{kind}_rank_{rank}_of_{count}.pt")
    if count > 1:
        saved = {name: stored["state"] for name, stored in cases.items()} | {"moments": moments}
        checkpoint.save(saved, checkpoint_id=f"expert_parallel_{kind}_checkpoint")


def tiny(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **TEXT, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)


def logits_of(model):
    return lambda ids: model(ids).logits


def write_models():
    """A whole model's pickle also holds transformers' private state, which its releases change."""
    ids = torch.arange(3, 15).view(1, -1)
    for kind in MODELS:
        tiny(kind).save_pretrained(f"models/{kind}")
    for kind, format in LOADED:
        stem = f"models/{kind}-{format}"
        model = integration.from_pretrained(f"models/{kind}", format=format)
        model.save_pretrained(f"{stem}-saved")
        releases.run_command("quantize", f"models/{kind}", f"{stem}-converted", "--format", format)
        values = releases.describe_values(ragtile.load(f"{stem}-converted"))
        stored = case(logits_of(model), (ids,), state=model.state_dict(), values=values)
        torch.save(stored, f"{stem}-state.pt")
        torch.save(model, f"{stem}-model.pt")
    integration.register()
    model = tiny("qwen3_moe", experts_implementation="ragtile")
    integration.cache_weights(model)
    torch.save(case(logits_of(model), (ids,), module=model), "models/cached.pt")


def main():
    if ragtile.__version__ != "0.2.0":
        sys.exit(f"ragtile is {ragtile.__version__}; only 0.2.0 may write these files")
    releases.WRITTEN_BY_0_2.mkdir()  # This fails if they have been written.
    # Relative paths keep the folder's location out of the files.
    with contextlib.chdir(releases.WRITTEN_BY_0_2):
        torch.manual_seed(0)
        # This fills the gaps between aligned rows, which torch.save also writes.
        torch.use_deterministic_algorithms(True)
        write_quantized()
        write_quantized_linears()
        write_grouped_linears()
        write_models()
        for kind in ("group", "mesh"):
            for count in (1, 2):
                ranks.on_ranks(count, write_expert_parallel, kind)


if __name__ == "__main__":
    main()
