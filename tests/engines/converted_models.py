"""What `ragtile quantize` writes by default, each with a twin that holds its values in BF16.

An engine loads both, and stops before its kernels repack the weights. They must then be equal.
"""

import json
from types import SimpleNamespace

import ragtile
import torch
import transformers
from ragtile._cli import app
from safetensors.torch import save_file
from typer.testing import CliRunner

_COMMON = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts_per_tok": 2,
}
_MODELS = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 128},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "moe_intermediate_size": 128, "first_k_dense_replace": 1},
        **{
            "n_group": 1,
            "topk_group": 1,
            "q_lora_rank": 128,
            "head_dim": 64,
            "topk_method": "noaux_tc",
        },
    },
    "mixtral": {"num_local_experts": 4},
    "glm4_moe": {"n_routed_experts": 4, "moe_intermediate_size": 128, "first_k_dense_replace": 0},
}


class Loaded(BaseException):
    """Stops an engine, and carries its weights."""


@torch.no_grad()
def convert(kind, options, root, **sizes):
    """The converted folder, and its twin."""
    config = transformers.AutoConfig.for_model(kind, **_COMMON | _MODELS[kind] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():  # Uneven rows, so that a misplaced scale shows.
        if parameter.dim() > 1:
            size = 0.08 if parameter.dim() == 3 else 0.04
            parameter.normal_(0, size).mul_(torch.rand(*parameter.shape[:-1], 1) + 0.4)
    model.get_input_embeddings().weight.normal_()
    model.save_pretrained(root / "twin")
    arguments = ["quantize", str(root / "twin"), str(root / "out"), "--format", *options.split()]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    values = {
        name: ragtile.dequantize(weight) if isinstance(weight, ragtile.Quantized) else weight
        for name, weight in ragtile.load(root / "out").items()
    }
    if kind == "gpt_oss" and options != "fp8_128x128":  # The converter has turned its stacks.
        values |= {
            name: stack.mT.contiguous() for name, stack in values.items() if stack.dim() == 3
        }
    save_file(values, root / "twin/model.safetensors")
    return SimpleNamespace(folder=root / "out"), SimpleNamespace(folder=root / "twin")


def has_refusal(checkpoint):
    return "transformers_weights" in json.loads((checkpoint.folder / "config.json").read_text())


def _int4_values(words, scales, zero_points):
    def nibbles(words):
        return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)

    if zero_points is None or not zero_points.numel():
        zero_points = torch.full(scales.shape, 8)
    elif zero_points.dtype == torch.int32:  # the plug-ins have unpacked them
        zero_points = nibbles(zero_points.mT).mT
    groups = nibbles(words).unflatten(-1, (scales.shape[-1], -1))
    return ((groups - zero_points[..., None]) * scales[..., None]).flatten(-2)


def _decoded(parts, name):
    data = parts.pop(name) if name in parts else parts.pop(f"{name}_packed")
    scale_name = f"{name}_scale_inv" if f"{name}_scale_inv" in parts else f"{name}_scale"
    if (data.dtype, parts[scale_name].dtype) == (torch.float8_e4m3fn, torch.float32):
        q = ragtile.Quantized(data, parts.pop(scale_name), "fp8_128x128")
    elif data.dtype == torch.int32:
        return _int4_values(data, parts.pop(f"{name}_scale"), parts.pop(f"{name}_zero_point", None))
    elif f"{name}_global_scale" in parts:
        inverse = parts.pop(f"{name}_global_scale").view(*data.shape[:-2], -1)
        assert (inverse == inverse[..., :1]).all()  # Engines take one for all that they fuse.
        scales = parts.pop(f"{name}_scale")
        q = ragtile.Quantized(data, scales, "nvfp4", global_scale=1 / inverse[..., 0])
    else:
        scales = parts.pop(f"{name}_scale").view(torch.float8_e8m0fnu)
        q = ragtile.Quantized(data, scales, "mxfp4" if data.dtype == torch.uint8 else "mxfp8")
    return ragtile.dequantize(q)


def weights_of(model):
    """An engine's matrices, decoded."""
    parts = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for name in [name for name in parts if name.endswith(("weight_scale", "weight_scale_inv"))]:
        weight = name.rpartition("_scale")[0]
        parts[weight] = _decoded(parts, weight)
    return {name: part for name, part in parts.items() if name.endswith("weight")}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        torch.testing.assert_close(actual[name], wanted, rtol=2**-7, atol=0, msg=name)
