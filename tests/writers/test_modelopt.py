"""What ModelOpt exports loads to the values that its own decoders give."""

import copy
import json

import modelopt.torch.quantization as mtq
import pytest
import ragtile
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import qtensor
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

FORMATS = {
    "FP8_DEFAULT_CFG": "fp8_1x128",
    "FP8_PER_CHANNEL_PER_TOKEN_CFG": "fp8_1x128",
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": "fp8_128x128",
    "MXFP8_DEFAULT_CFG": "mxfp8",
    "MXFP4_DEFAULT_CFG": "mxfp4",
    "NVFP4_DEFAULT_CFG": "nvfp4",
    "W4A16_NVFP4_CFG": "nvfp4",
}


def write(folder, kind, config):
    model = new_model(kind, folder / "in")
    mtq.quantize(model, copy.deepcopy(config), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=folder / "out")


def decode(q, data, scale, global_scale):
    if q.format == "nvfp4":
        kind, options = qtensor.NVFP4QTensor, {"block_sizes": {-1: 16}}
    elif q.format.startswith("mx"):
        kind, options = getattr(qtensor, f"{q.format.upper()}QTensor"), {"block_sizes": {-1: 32}}
    elif scale.dim() == 4:
        kind, options = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}
        scale = scale[:, 0, :, 0]
    else:
        kind, options = qtensor.FP8QTensor, {}
        scale = scale.reshape(-1, *[1] * (data.dim() - 1))
    packed = kind(q.shape, torch.float32, data.contiguous())
    return packed.dequantize(scale=scale, double_scale=global_scale, **options)


def assert_their_values(folder):
    ours = load_quantized(folder / "out")
    original, on_disk = stored(folder / "in"), stored(folder / "out")
    for name, q in ours.items():
        data, before, stem = on_disk[name], original[name], name
        if is_stack := data.dim() == 3:
            data, before, stem = data.mT, before.mT, f"{name}_weight"
        scale = on_disk[f"{stem}_scale"]
        scale = scale.mT if is_stack and q.format == "nvfp4" else scale
        assert torch.equal(values(q), decode(q, data, scale, on_disk.get(f"{stem}_scale_2")))
        assert_near_original(q, before)
    return ours


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("config", FORMATS)
def test_one_format(tmp_path, config, kind):
    write(tmp_path, kind, getattr(mtq, config))
    ours = assert_their_values(tmp_path)
    assert [q.format for q in ours.values()] == [FORMATS[config]] * WEIGHT_COUNTS[kind]


@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss"])
@pytest.mark.parametrize(
    "config", ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "NVFP4_DEFAULT_CFG"]
)
def test_experts_that_are_stored_transposed(tmp_path, config, kind):
    write(tmp_path, kind, getattr(mtq, config))
    ours = assert_their_values(tmp_path)
    assert len(ours) == WEIGHT_COUNTS[kind]
    assert sum(len(q.shape) == 3 for q in ours.values()) == 2
    assert_converts(tmp_path)


@pytest.mark.parametrize("config", ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "MXFP4_DEFAULT_CFG"])
def test_transposed_experts_in_other_formats_are_refused(tmp_path, config):
    write(tmp_path, "gpt_oss", getattr(mtq, config))
    with pytest.raises(ValueError, match=r"down_proj in .* stored as \[E, K, N\]"):
        ragtile.load(tmp_path / "out")


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_mixed_precision(tmp_path, kind):
    config = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    for quantizer in ("weight", "input"):
        fp8 = {"num_bits": (4, 3), "axis": None}
        config["quant_cfg"].append(
            {"quantizer_name": f"*self_attn*{quantizer}_quantizer", "cfg": fp8}
        )
    write(tmp_path, kind, config)
    marker = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert marker["quant_algo"] == "MIXED_PRECISION"
    ours = assert_their_values(tmp_path)
    assert len(ours) == WEIGHT_COUNTS[kind]
    for name, q in ours.items():
        assert q.format == ("fp8_1x128" if "self_attn" in name else "nvfp4")
    assert_converts(tmp_path)


@pytest.mark.parametrize(
    ("config", "name"), [("INT4_AWQ_CFG", "INT4"), ("INT8_SMOOTHQUANT_CFG", "INT8")]
)
def test_integers_are_refused_by_name(tmp_path, config, name):
    write(tmp_path, "llama", getattr(mtq, config))
    with pytest.raises(ValueError, match=f"has {name} weights"):
        ragtile.load(tmp_path / "out")
