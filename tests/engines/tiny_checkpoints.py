"""Tiny models with experts in each format, and what transformers makes of their decoded weights."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import ragtile
import torch
import transformers
from int4_writers import Int4, marker_of, tensors_of
from ragtile._cli import app
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

PROMPT = torch.randint(3, 128, (48,), generator=torch.Generator().manual_seed(0)).tolist()

_COMMON = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MODELS = {
    # Two ranks split I into 192, which is not whole FP8 blocks.
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 384, "norm_topk_prob": True},
    # It has a shared expert, and scales the routed ones.
    "glm4_moe": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 2.5,
    },
    # Two ranks split I into 80, which is not whole MXFP4 blocks.
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 160, "sliding_window": 16},
}
# The engines' own dense kernels are not compiled here, so these stay in BF16 except in WHOLE_FP8.
WHOLE_FP8 = "whole_fp8"
_DENSE = ("self_attn", "shared_experts")
_EXPERT = re.compile(r".*\.experts\.\d+\.\w+\.weight")
_IGNORED = ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$", "re:.*shared_experts.*"]


@dataclass
class Checkpoint:
    folder: Path
    reference: transformers.PreTrainedModel

    @torch.no_grad()
    def _gap(self, tokens, logprobs):
        ids = torch.tensor(tokens)
        expected = self.reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        return (expected[-len(logprobs) :, 0] - torch.tensor(logprobs)).abs().mean().item()

    def _rotate_experts(self, steps):
        for name, parameter in self.reference.named_parameters():
            if ".experts." in name:
                parameter.data = parameter.data.roll(steps, 0)

    def assert_matches(self, tokens, logprobs, tolerance=0.05, least_control=0.3):
        """`logprobs` are those of the last tokens. The control has the wrong experts."""
        gap = self._gap(tokens, logprobs)
        self._rotate_experts(1)
        control = self._gap(tokens, logprobs)
        self._rotate_experts(-1)
        print(f"{self.folder.name}: mean gap {gap:.3f}, and {control:.3f} with the wrong experts")
        assert gap < tolerance
        assert control > least_control


@torch.no_grad()
def _save_model(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | _MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "embed_tokens" in name:
            parameter.normal_()
        elif ".experts." in name and name.endswith("bias"):
            parameter.normal_(0, 0.3)
        elif ".experts." in name:  # large enough to matter, and uneven, so a misplaced scale shows
            rows = torch.linspace(0.4, 1.6, parameter.shape[1])[:, None]
            parameter.normal_(0, 0.06).mul_(rows * (torch.rand(len(parameter), 1, 1) / 2 + 0.75))
        elif name.endswith(("mlp.gate.weight", "router.weight")):
            parameter.normal_(0, 0.1)
        elif name.endswith("sinks"):  # SGLang's attention in plain PyTorch has none
            parameter.fill_(-30)
        elif "lm_head" in name:
            parameter.normal_(0, 0.04)
        elif "layernorm" in name:  # so that the wrong norm's weight shows
            parameter.uniform_(0.5, 1.5)
        elif name.endswith("router.bias"):
            parameter.normal_()
        elif "shared_experts" in name:
            parameter.normal_(0, 0.05)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
    model.save_pretrained(folder)


def _fp8(weight, amax):
    scale = amax.float() / 448
    return (weight / scale).to(torch.float8_e4m3fn), scale


def _per_channel(weight):
    data, scale = _fp8(weight, weight.abs().amax(1, keepdim=True))
    return {"weight": data, "weight_scale": scale}, data.float() * scale


def _per_tensor(weight):
    data, scale = _fp8(weight, weight.abs().max())
    parts = {"weight": data, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    return parts, data.float() * scale


def _per_block(weight):
    q = ragtile.quantize(weight, "fp8_128x128")
    return {"weight": q.data, "weight_scale": q.scales}, ragtile.dequantize(q, torch.float32)


def _modelopt_nvfp4(weight):
    q = ragtile.quantize(weight, "nvfp4")
    parts = {
        "weight": q.data,
        "weight_scale": q.scales,
        "weight_scale_2": q.global_scale.reshape(()),
        "input_scale": torch.tensor(0.1),
    }
    return parts, ragtile.dequantize(q, torch.float32)


def _int4(writer, size, symmetric, weight):
    groups = weight.float().unflatten(1, (-1, size))
    scales = (groups.abs().amax(2) / 6).bfloat16().half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(6, 10, scales.shape)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).flatten(1).long()
    q = Int4(codes, scales, zeros, torch.arange(weight.shape[1]) // size)
    return {name[1:]: part for name, part in tensors_of(writer, "", q).items()}, q.values


def _int4_writer(writer, size, symmetric, **settings):
    marker = marker_of(writer, size, symmetric) | settings
    return functools.partial(_int4, writer, size, symmetric), marker


def _compressed_tensors(weights, inputs):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | weights,
        "input_activations": fp8 | inputs,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": _IGNORED,
    }


def _modelopt(algorithm):
    ignored = ["lm_head", "*self_attn*", "*mlp.gate"]
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ignored}


_BLOCKS = _compressed_tensors(
    {"strategy": "block", "block_structure": [128, 128]},
    {"strategy": "group", "group_size": 128, "dynamic": True},
)
_CHANNELS = _compressed_tensors({"strategy": "channel"}, {"strategy": "token", "dynamic": True})
_TENSORS = _compressed_tensors({"strategy": "tensor"}, {"strategy": "tensor"})
_DENSE_LAYERS = [
    f"model.layers.{layer}.{name}"
    for layer in range(2)
    for name in ("mlp.gate", *(f"self_attn.{part}_proj" for part in "qkvo"))
]
_VLLM_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": _DENSE_LAYERS}
_AUTO_ROUND = {
    "block_name_to_quantize": "model.layers",
    "extra_config": {name: {"bits": 16} for name in _DENSE_LAYERS},
}
# As other tools write them. Gate and up get different scales in all of these.
_OTHER_WRITERS = {
    "per_block_fp8": (_per_block, _BLOCKS),
    "per_channel_fp8": (_per_channel, _CHANNELS),
    "per_tensor_fp8": (_per_tensor, _TENSORS),
    "vllm_fp8": (_per_tensor, _VLLM_FP8),
    "modelopt_fp8": (_per_tensor, _modelopt("FP8")),
    "modelopt_nvfp4": (_modelopt_nvfp4, _modelopt("NVFP4")),
}
INT4_FORMATS = {
    "w4a16": _int4_writer("compressed-tensors", 32, True, ignore=_IGNORED),
    "w4a16_asymmetric": _int4_writer("compressed-tensors", 128, False, ignore=_IGNORED),
    "awq": _int4_writer("awq", 128, False),
    "gptq": _int4_writer("gptqmodel", 128, True, desc_act=False),
    "gptq_v2": _int4_writer(
        "gptq_v2", 64, True, desc_act=False, modules_in_block_to_quantize=["mlp.experts"]
    ),
    "auto_round_gptq": _int4_writer("auto_round:auto_gptq", 128, False, **_AUTO_ROUND),
    "auto_round_awq": _int4_writer("auto_round:auto_awq", 32, True, **_AUTO_ROUND),
}
_OTHER_WRITERS |= INT4_FORMATS


def _write(source, folder, encode, marker):
    stored, decoded = load_file(source / "model.safetensors"), {}
    for name in list(filter(_EXPERT.fullmatch, stored)):
        parts, decoded[name] = encode(stored.pop(name))
        stored |= {name.removesuffix("weight") + k: v.contiguous() for k, v in parts.items()}
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": marker}))
    return decoded


def _convert(source, folder, format):
    names = load_file(source / "model.safetensors")
    excluded = [f"--exclude={part}" for part in _DENSE if any(part in name for name in names)]
    if format == WHOLE_FP8:
        format, excluded = "fp8_128x128", []
    arguments = ["quantize", str(source), str(folder), f"--format={format}", *excluded]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    decoded = {}
    for name, q in ragtile.load(folder).items():
        if isinstance(q, ragtile.Quantized):
            values = ragtile.dequantize(q, torch.float32)
            decoded[name] = values.mT if values.dim() == 3 else values  # gpt-oss's are [E, K, N]
    return decoded


class Checkpoints:
    """Makes each checkpoint when it is first asked for."""

    def __init__(self, root):
        self._root = root
        self._made = {}

    def __call__(self, kind, format):
        if (kind, format) not in self._made:
            self._made[kind, format] = self._make(kind, format)
        return self._made[kind, format]

    def _make(self, kind, format):
        source, folder = self._root / kind, self._root / f"{kind}-{format}"
        if not source.exists():
            _save_model(kind, source)
        if format == "bf16":
            folder, decoded = source, load_file(source / "model.safetensors")
        elif format in _OTHER_WRITERS:
            decoded = _write(source, folder, *_OTHER_WRITERS[format])
        else:
            decoded = _convert(source, folder, format)
        original = load_file(source / "model.safetensors")
        assert decoded
        assert decoded.keys() <= original.keys()
        config = transformers.AutoConfig.from_pretrained(source)
        reference = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            None, config=config, state_dict=original | decoded, dtype=torch.float32
        )
        return Checkpoint(folder, reference)
