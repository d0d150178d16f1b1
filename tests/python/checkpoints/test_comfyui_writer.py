"""What the converter keeps, writes and refuses for ComfyUI. These tests need no ComfyUI."""

import json

import pytest
import ragtile
import torch
from checkpoints import assert_same_bytes, convert, quantized_names, run, weight
from ragtile._checkpoints.writers import comfyui as writer
from safetensors.torch import save_file

DETECTED = "ComfyUI may detect the model from its shape"
UNSCALED = "ComfyUI may read it without its scales"
OTHER_PART = "not part of the diffusion model"
PREFIXES = ["", "model.diffusion_model.", "net.", "some.other."]
WHOLE, ODD_ROWS, ODD_COLUMNS = (64, 64), (40, 64), (64, 40)


def kept(layers, format, prefix=""):
    """The reasons, for a model that has these layers and one more in a block."""
    layers = {"blocks.7.mlp.fc": WHOLE} | layers
    shapes = {f"{prefix}{layer}.weight": shape for layer, shape in layers.items()}
    reasons = writer.obstacles(shapes, format)
    return {name.removeprefix(prefix).removesuffix(".weight"): why for name, why in reasons.items()}


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(
    "layer",
    [
        "img_in",
        "label_emb.0.0",
        "input_of_a_future_model.proj.1",
        "transformer_blocks.0.attn2.to_k",
        "down_blocks.1.0.channelwise.0",
    ],
)
def test_a_layer_whose_columns_are_read_is_kept_if_its_shape_would_change(prefix, layer):
    assert kept({layer: WHOLE}, "nvfp4", prefix) == {layer: DETECTED}
    assert kept({layer: WHOLE}, "mxfp8", prefix) == {}
    for shape in (ODD_ROWS, ODD_COLUMNS):
        assert kept({layer: shape}, "mxfp8", prefix) == {layer: DETECTED}
        assert kept({layer: shape}, "fp8", prefix) == {}


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_a_layer_whose_rows_are_read_is_kept_only_if_they_would_be_padded(prefix, format):
    layer = "blocks.0.ffn.0"
    assert kept({layer: ODD_ROWS}, format, prefix) == {layer: DETECTED}
    assert kept({layer: ODD_COLUMNS}, format, prefix) == {}


@pytest.mark.parametrize(
    "layer",
    [
        "blocks.1.ffn.0",
        "blocks.10.ffn.0",
        "vace_blocks.0.ffn.0",
        "transformer_blocks.1.attn2.to_k",
        "time_projection.1",
        "double_stream_modulation_img.lin",
    ],
)
def test_other_layers_may_be_packed_and_padded(layer):
    assert kept({layer: (40, 40)}, "nvfp4") == {}


def test_only_a_unets_first_cross_attention_is_kept():
    blocks = ["output_blocks.0", "middle_block", "input_blocks.10", "input_blocks.4"]
    layers = [f"{block}.1.transformer_blocks.0.attn2.to_k" for block in blocks]
    assert kept(dict.fromkeys(layers, WHOLE), "nvfp4") == {layers[-1]: DETECTED}


@pytest.mark.parametrize("format", writer.WRITTEN_FORMATS)
@pytest.mark.parametrize(
    "layer",
    [
        "trainable_cond_mask",
        "model.embed_tokens",
        "motion_encoder.enc.fc.3",
        "pixel_blocks.1.adaLN_modulation.0",
    ],
)
def test_a_weight_that_comfyui_uses_directly_is_kept_in_every_format(layer, format):
    assert kept({layer: WHOLE}, format) == {layer: UNSCALED}


@pytest.mark.parametrize("format", writer.WRITTEN_FORMATS)
@pytest.mark.parametrize(
    ("prefix", "other"),
    [
        ("model.diffusion_model.", "cond_stage_model.transformer.text_model"),
        ("model.model.", "pretransform.model"),
        ("model.", "text_encoders.clip_l.transformer.text_model"),
    ],
)
def test_only_a_checkpoints_diffusion_model_is_quantized(prefix, other, format):
    name = f"{other}.encoder.layers.0.mlp.fc1.weight"
    shapes = {f"{prefix}blocks.0.mlp.fc.weight": WHOLE, name: WHOLE}
    assert writer.obstacles(shapes, format) == {name: OTHER_PART}
    writer.check(shapes)


def test_the_report_gives_the_reason_and_include_does_not_override_it(tmp_path):
    source, result = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    tensors = {"img_in.weight": weight(64, 64), "double_blocks.0.img_mlp.0.weight": weight(64, 64)}
    save_file(tensors, source)
    report = convert(source, result, "nvfp4 --target comfyui --include img_in")
    assert f"kept: {DETECTED}" in report
    loaded = ragtile.load(result)
    assert quantized_names(loaded) == {"double_blocks.0.img_mlp.0.weight"}
    assert_same_bytes(loaded["img_in.weight"], tensors["img_in.weight"])


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_fp8_is_stored_unpadded_with_one_scale(place):
    data = torch.randn(130, 300).to(place, torch.float8_e4m3fn)
    scales = torch.full((2, 3), 0.25, device=place)
    parts = writer.pack("a.weight", ragtile.Quantized(data, scales, "fp8_128x128"))
    assert json.loads(parts.pop("a.comfy_quant").numpy().tobytes()) == {"format": "float8_e4m3fn"}
    assert {name: (part.dtype, part.shape) for name, part in parts.items()} == {
        "a.weight": (torch.float8_e4m3fn, (130, 300)),
        "a.weight_scale": (torch.float32, ()),
    }
    if place == "cpu":
        assert parts["a.weight_scale"] == 0.25
        assert_same_bytes(parts["a.weight"], data)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ("single_transformer_blocks.0.attn.to_q", "diffusers' tensor names"),
        ("single_transformer_blocks.3.attn.to_qkv_mlp_proj", "diffusers' tensor names"),
        ("transformer_blocks.0.norm1_context.linear", "diffusers' tensor names"),
        ("encoder.layers.0.mlp.fc1", "a CLIP model"),
        ("down_blocks.0.resnets.0.time_emb_proj", "diffusers' tensor names"),
        ("text_model.encoder.layers.0.mlp.fc1", "a CLIP model"),
        ("vision_model.encoder.layers.0.mlp.fc1", "an image encoder"),
        ("encoder.block.0.layer.0.SelfAttention.k", "smaller than XXL"),
        ("controlnet_blocks.0", "a ControlNet"),
        ("diffusion_model.blocks.0.ffn.0.lora_A", "a LoRA"),
        ("decoder.conv_in", "a VAE"),
    ],
)
def test_what_comfyui_would_misread_is_refused(tmp_path, layer, words):
    source = tmp_path / "in.safetensors"
    save_file({f"{layer}.weight": weight(*WHOLE), "blocks.0.fc.weight": weight(*WHOLE)}, source)
    result = run(source, tmp_path / "out.safetensors", "mxfp8 --target comfyui")
    assert result.exit_code == 1
    assert words in result.stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "layers",
    [
        ["encoder.block.0.layer.0.SelfAttention.k"],
        ["vision_model.encoder.layers.0.mlp.fc1", "model.layers.0.mlp.up_proj"],
    ],
)
def test_large_text_encoders_are_converted(tmp_path, layers):
    source, result = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({f"{layer}.weight": weight(4096, 32) for layer in layers}, source)
    convert(source, result, "fp8 --target comfyui")
    assert f"{layers[-1]}.weight" in quantized_names(ragtile.load(result))
