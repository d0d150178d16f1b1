"""Models that are small enough to quantize in a second, and checks of what `load` gives."""

import ragtile
import tokenizers
import torch
import transformers
from checkpoints import convert
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import load_file

_SIZES = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SETTINGS = {
    "llama": {},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 384},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
# The four of attention, and then the dense, routed and shared matrices or stacks.
WEIGHT_COUNTS = {"llama": 4 + 3, "qwen3_moe": 4 + 3 * 3, "llama4_text": 4 + 2 + 3, "gpt_oss": 4 + 2}
TOKENS = torch.arange(128).view(2, 64)


@torch.no_grad()
def new_model(kind, folder, **settings):
    """Saves it in BF16, and loads it as a user would."""
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _SETTINGS[kind] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.dim() > 1:  # rows of different sizes, so that a misplaced scale shows
            parameter.mul_(torch.rand(*parameter.shape[:-1], 1) + 0.2)
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def new_tokenizer(folder):
    """Some writers ask for one even though their samples are tokens already."""
    characters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    special = {"pad_token": "\0", "bos_token": "\1", "eos_token": "\2"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(characters), **special
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def load_quantized(folder):
    return {k: v for k, v in ragtile.load(folder).items() if isinstance(v, ragtile.Quantized)}


def values(q):
    return ragtile.dequantize(q, torch.float32)


def assert_converts(folder):
    """Decoded, it is the model that `from_pretrained` makes. It also converts to another format."""
    convert(folder / "out", folder / "bf16", "bf16")
    assert not list((folder / "bf16").glob("*quant*.json"))
    plain, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "bf16", dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(problems.values()), problems
    expected = from_pretrained(folder / "out", dtype=torch.bfloat16).dequantize().state_dict()
    torch.testing.assert_close(plain.state_dict(), expected, rtol=0, atol=0)

    convert(folder / "out", folder / "mxfp8", "mxfp8")
    for name, found in from_pretrained(folder / "mxfp8").dequantize().state_dict().items():
        assert (found - expected[name]).norm() <= 0.05 * expected[name].float().norm(), name


def assert_near_original(q, original, limit=None):
    """Holds only if the name and the orientation are right too."""
    limit = limit or (0.06 if "fp8" in q.format else 0.2)
    assert (values(q) - original).norm() < limit * original.float().norm()
