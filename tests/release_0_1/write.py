"""Wrote the folder `files` with ragtile 0.1.0 (commit 7cea736) and PyTorch 2.11, on a CPU.

Those files stand for what users have stored, so they are never written again. The command was:

    PYTHONPATH=tests/python/support python tests/release_0_1/write.py
"""

import contextlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

import ragtile
import releases
import torch
import torch.distributed as dist
import transformers
from ragtile.integrations import transformers as integration
from safetensors.torch import save_file
from torch.distributed import checkpoint

LAYOUTS = ("row_major", "swizzled")
ORDERS = ("low_first", "high_first")
ENCODINGS = [
    ("fp8_1x128", "row_major", "low_first"),
    ("fp8_128x128", "row_major", "low_first"),
    *itertools.product(["mxfp8"], LAYOUTS, ["low_first"]),
    *itertools.product(["mxfp4", "nvfp4"], LAYOUTS, ORDERS),
]

EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 2, 33, 9, 12
# None of these is the default, so that a pickle which loses one gives another result.
LAYER_OPTIONS = {
    "activation": "gelu",
    "clamp": 1.5,
    "up_offset": 1.0,
    "interleaved": True,
    "max_sms": 8,
}
EXPERT_ENCODINGS = {
    "plain": None,
    "fp8_128x128": {"format": "fp8_128x128"},
    "mxfp8": {"format": "mxfp8"},
    "mxfp4": {"format": "mxfp4", "scale_layout": "swizzled"},
    "nvfp4": {"format": "nvfp4", "nibble_order": "high_first"},
}

CONVERSIONS = {
    **{
        name: f"--format {name}" for name in ("fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4")
    },
    "nvfp4-experts": "--format nvfp4 --include experts --exclude k_proj",
    "mxfp8-comfyui": "--format mxfp8 --target comfyui",
    "nvfp4-comfyui": "--format nvfp4 --target comfyui",
}


def write_json(name, content):
    Path(name).write_text(json.dumps(content, indent=1) + "\n")


def uneven(*shape):
    """Rows of different sizes, so that a scale in the wrong place shows."""
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1).add(0.1)).bfloat16()


def write_quantized():
    tensors = {}
    for format, layout, order in ENCODINGS:
        x = uneven(1, 129, 131) if format == "fp8_128x128" else uneven(2, 3, 131)
        q = ragtile.quantize(x, format, scale_layout=layout, nibble_order=order)
        tensors[f"{format} {layout} {order}"] = q
    tensors["one global scale"] = ragtile.quantize(uneven(2, 3, 131), "nvfp4", global_scale=0.01)
    torch.save(tensors, "quantized.pt")
    write_json("quantized.json", releases.describe_values(tensors))


def grouped_inputs():
    return uneven(TOKENS, HIDDEN), torch.tensor([5, TOKENS], dtype=torch.int32)


def routed_inputs(hidden_size):
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(2)
    return torch.randn(TOKENS, hidden_size).bfloat16(), ids, weights


def case(call, inputs, **stored):
    return {"inputs": inputs, "output": call(*inputs).detach(), **stored}


def write_grouped_linears():
    cases = {}
    for name in ("plain", "cached"):
        module = ragtile.nn.GroupedLinear(EXPERTS, HIDDEN, INTERMEDIATE, dtype=torch.bfloat16)
        if name == "cached":
            module.cache_weights()
        cases[name] = case(module, grouped_inputs(), module=module, state=module.state_dict())
    torch.save(cases, "grouped_linear.pt")


def write_weight_cache():
    weight = torch.nn.Parameter(uneven(EXPERTS, HIDDEN, INTERMEDIATE))
    cache = ragtile.WeightCache(weight, transposed=True, backward=False)

    def multiply(x, offs):
        return ragtile.grouped_linear(x, cache, offs)

    torch.save(case(multiply, grouped_inputs(), cache=cache, weight=weight), "weight_cache.pt")


def expert_parallel(encoding):
    gate_up = uneven(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / 2
    down = uneven(EXPERTS, HIDDEN, INTERMEDIATE)
    biases = {"gate_up_bias": uneven(*gate_up.shape[:2]), "down_bias": uneven(*down.shape[:2])}
    if encoding:
        gate_up, down = (ragtile.quantize(weights, **encoding) for weights in (gate_up, down))
    return ragtile.nn.ExpertParallel(gate_up, down, **biases, **LAYER_OPTIONS)


def write_one_rank():
    cases = {}
    for name, encoding in (EXPERT_ENCODINGS | {"cached": None}).items():
        module = expert_parallel(encoding)
        if name == "cached":
            module.cache_weights()
        stored = {"module": module, "state": module.state_dict(), "encoding": encoding}
        cases[name] = case(module, routed_inputs(HIDDEN), options=LAYER_OPTIONS, **stored)
    torch.save(cases, "expert_parallel.pt")


def write_two_ranks(rank):
    cases = {}
    for name in ("plain", "nvfp4"):
        encoding = EXPERT_ENCODINGS[name]
        module = expert_parallel(encoding)
        stored = {"state": module.state_dict(), "encoding": encoding, "options": LAYER_OPTIONS}
        cases[name] = case(module, routed_inputs(HIDDEN), **stored)
    torch.save(cases, f"expert_parallel_rank_{rank}_of_2.pt")
    states = {name: stored["state"] for name, stored in cases.items()}
    checkpoint.save(states, checkpoint_id="expert_parallel_checkpoint")


def run_rank(rank, ranks, folder):
    torch.manual_seed(ranks)
    store = dist.FileStore(f"{folder}/store-{ranks}", ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    if ranks == 1:
        write_one_rank()
    else:
        write_two_ranks(rank)
    dist.destroy_process_group()


def write_transformers_experts():
    """A whole model's pickle holds transformers' private state, which its releases change.

    So this keeps the part that is ours: the parameters, and what `cache_weights` added.
    """
    integration.register()
    cases = {}
    for kind in ("mixtral", "gpt_oss"):
        config = {
            "model_type": kind,
            "vocab_size": 8,
            "hidden_size": 16,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "initializer_range": 0.3,
        }
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), experts_implementation="ragtile"
        )
        experts = model.model.layers[0].mlp.experts.bfloat16()
        others = set(vars(experts)) - {"_parameters"}
        integration.cache_weights(model)
        ours = {name: value for name, value in vars(experts).items() if name not in others}
        cases[kind] = case(experts, routed_inputs(16), config=config, attributes=ours)
    torch.save(cases, "transformers_experts.pt")


def write_source(folder):
    """Two shards, with layers that share a scale, a partial block, a stack and tensors to keep."""
    shards = {
        "model-00001-of-00002.safetensors": {
            "model.embed_tokens.weight": uneven(2, 16),
            "model.layers.0.self_attn.q_proj.weight": uneven(3, 128),
            "model.layers.0.self_attn.q_proj.bias": uneven(3),
        },
        "model-00002-of-00002.safetensors": {
            "model.layers.0.self_attn.k_proj.weight": uneven(2, 128),
            "model.layers.0.self_attn.o_proj.weight": uneven(2, 37),
            "model.layers.0.mlp.experts.down_proj": uneven(2, 2, 32),
        },
    }
    folder.mkdir(parents=True)
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    weight_map = {key: name for name, tensors in shards.items() for key in tensors}
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    write_json(folder / "config.json", {"model_type": "llama"})


def write_conversions():
    write_source(Path("converted/source"))
    expected = {}
    for (stem, options), suffix in itertools.product(CONVERSIONS.items(), ("", ".safetensors")):
        destination = Path("converted", stem + suffix)
        releases.run_command("quantize", "converted/source", destination, *options.split())
        values = releases.describe_values(ragtile.load(destination))
        expected[destination.name] = {"options": options, "values": values}
    write_json("converted.json", expected)


def main():
    if ragtile.__version__ != "0.1.0":
        sys.exit(f"ragtile is {ragtile.__version__}; only 0.1.0 may write these files")
    releases.WRITTEN_BY_0_1.mkdir()  # This fails if they have been written.
    # Relative paths keep the folder's location out of the distributed checkpoint.
    with contextlib.chdir(releases.WRITTEN_BY_0_1), tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        # This fills the gaps between aligned rows, which torch.save also writes.
        torch.use_deterministic_algorithms(True)
        write_quantized()
        write_grouped_linears()
        write_weight_cache()
        write_transformers_experts()
        write_conversions()
        run_rank(0, 1, folder)
        torch.multiprocessing.spawn(run_rank, (2, folder), 2)


if __name__ == "__main__":
    main()
