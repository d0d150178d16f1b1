"""What llm-compressor writes loads to the values that its own decoders give."""

import pytest
import ragtile
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from tiny_models import (
    TOKENS,
    WEIGHT_COUNTS,
    assert_converts,
    assert_near_original,
    load_quantized,
    new_model,
    stored,
    values,
)
from torch.utils.data import DataLoader
from transformers import ByT5Tokenizer

FORMATS = {
    "FP8": "fp8_1x128",
    "FP8_DYNAMIC": "fp8_1x128",
    "FP8_BLOCK": "fp8_128x128",
    "MXFP8": "mxfp8",
    "MXFP4": "mxfp4",
    "NVFP4": "nvfp4",
    "NVFP4A16": "nvfp4",
    "W4A16": "int4_g128",
    "W4A16_ASYM": "int4_g128",
}


def write(folder, kind, presets, modifier=QuantizationModifier, weights=None, **settings):
    """`presets` gives each scheme's targets. Returns the scheme of each quantized weight."""
    model = new_model(kind, folder / "in", **settings)
    groups = {name: preset_name_to_scheme(name, targets) for name, targets in presets.items()}
    for scheme in groups.values() if weights else ():
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | weights)
    recipe = modifier(config_groups=groups, ignore=["lm_head", "re:.*gate$"])
    samples = DataLoader([{"input_ids": row} for row in TOKENS])
    # It asks for a tokenizer even though the samples are tokens already.
    oneshot(model=model, recipe=recipe, dataset=samples, processor=ByT5Tokenizer())
    model.save_pretrained(folder / "out", save_compressed=True)
    return {
        f"{name}.weight": module.quantization_scheme
        for name, module in model.named_modules()
        if hasattr(module, "quantization_scheme")
    }


def assert_their_values(folder, schemes, error=None):
    ours = load_quantized(folder / "out")
    original, on_disk = stored(folder / "in"), stored(folder / "out")
    assert ours.keys() == schemes.keys()
    for name, scheme in schemes.items():
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        layer = name.removesuffix("weight")
        parts = {part: on_disk[layer + part] for part in compressor.compression_param_names(scheme)}
        if ours[name].format.startswith(("fp8", "int4")):  # they decode in the scale's type
            parts["weight_scale"] = parts["weight_scale"].float()
        theirs = compressor.decompress(parts, scheme)["weight"]
        # NVFP4 is decoded to BF16, which cannot hold it.
        rounding = 2**-7 if ours[name].format == "nvfp4" else 0
        torch.testing.assert_close(values(ours[name]), theirs.float(), rtol=rounding, atol=0)
        assert_near_original(ours[name], original[name], error)
    return ours


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("preset", FORMATS)
def test_one_scheme(tmp_path, preset, kind):
    ours = assert_their_values(tmp_path, write(tmp_path, kind, {preset: ["Linear"]}))
    assert [q.format for q in ours.values()] == [FORMATS[preset]] * WEIGHT_COUNTS[kind]


def test_partial_blocks(tmp_path):
    schemes = write(tmp_path, "llama", {"FP8_BLOCK": ["Linear"]}, intermediate_size=192)
    assert len(assert_their_values(tmp_path, schemes)) == WEIGHT_COUNTS["llama"]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_several_schemes(tmp_path, kind):
    presets = {
        "FP8_DYNAMIC": ["re:.*[qkv]_proj$"],
        "FP8_BLOCK": ["model.layers.0.self_attn.o_proj"],
        "NVFP4A16": ["re:.*(gate|up)_proj$"],
        "MXFP4": ["re:.*down_proj$"],
    }
    ours = assert_their_values(tmp_path, write(tmp_path, kind, presets))
    assert {q.format for q in ours.values()} == {FORMATS[preset] for preset in presets}
    assert_converts(tmp_path)


@pytest.mark.parametrize(
    ("weights", "format"),
    [
        ({"group_size": 32}, "int4_g32"),
        ({"group_size": 64, "symmetric": False}, "int4_g64"),
        ({"strategy": "channel", "group_size": None, "symmetric": False}, "int4_g128"),
    ],
)
def test_gptq(tmp_path, weights, format):
    schemes = write(tmp_path, "qwen3_moe", {"W4A16": ["Linear"]}, GPTQModifier, weights)
    assert {q.format for q in assert_their_values(tmp_path, schemes, error=0.5).values()} == {
        format
    }


def test_int4_experts_beside_fp8_attention(tmp_path):
    presets = {"FP8_BLOCK": ["re:.*self_attn.*proj$"], "W4A16": ["re:.*experts.*proj$"]}
    ours = assert_their_values(tmp_path, write(tmp_path, "qwen3_moe", presets))
    assert {q.format for q in ours.values()} == {"fp8_128x128", "int4_g128"}
    assert_converts(tmp_path)


@pytest.mark.parametrize(
    ("preset", "name"), [("W4AFP8", "INT4"), ("W8A16", "INT8"), ("W8A8", "INT8")]
)
def test_other_integers_are_refused_by_name(tmp_path, preset, name):
    write(tmp_path, "llama", {preset: ["Linear"]})
    with pytest.raises(ValueError, match=f"has {name} weights"):
        ragtile.load(tmp_path / "out")
