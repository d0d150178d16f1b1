"""Real diffusers opens what the converter writes for its models."""

import re
from pathlib import Path

import diffusers
import pytest
import ragtile
import torch
from checkpoints import convert, quantized_names, run, stored, values
from manual import readers_by_the_manual, recipe, run_recipe

FORMATS = ("fp8", "mxfp8", "nvfp4")


@pytest.fixture
def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), shift_factor=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, vae, transformer=transformer, **absent)
    pipeline.to(torch.bfloat16).save_pretrained("FLUX.1-dev")
    return pipeline


def image_of(pipeline):
    generator = torch.Generator().manual_seed(0)
    text, pooled = (torch.randn(*n, 32, generator=generator).bfloat16() for n in ((1, 8), (1,)))
    sizes = {"height": 16, "width": 16, "num_inference_steps": 2, "output_type": "pt"}
    result = pipeline(prompt_embeds=text, pooled_prompt_embeds=pooled, generator=generator, **sizes)
    return result.images.float()


def decoded(file):
    tensors = ragtile.load(file)
    return tensors | {name: values(tensors[name]) for name in quantized_names(tensors)}


@pytest.mark.parametrize("format", FORMATS)
def test_the_manuals_recipe_draws_what_the_decoded_weights_do(flux, monkeypatch, format):
    _, _, source, file, *_ = recipe("models.md", "quantize FLUX").split()
    assert "Read by: diffusers" in convert(source, file, format)
    # The tiny pipeline has no text encoders.
    absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    load = diffusers.DiffusionPipeline.from_pretrained
    monkeypatch.setattr(
        diffusers.DiffusionPipeline, "from_pretrained", lambda *a, **k: load(*a, **k, **absent)
    )
    pipeline = run_recipe("models.md", "from_single_file")["pipeline"]

    original = image_of(flux)
    flux.transformer.load_state_dict(decoded(file))
    expected = image_of(flux)
    assert (image_of(pipeline) - expected).norm() < 0.02 * expected.norm()
    assert not torch.equal(original, expected)


def test_adaln_is_quantized_and_the_head_is_kept(flux):
    convert("FLUX.1-dev", "out.safetensors", "nvfp4")
    in_blocks = {
        f"{name}.weight"
        for name, module in flux.transformer.named_modules()
        if isinstance(module, torch.nn.Linear) and "transformer_blocks" in name
    }
    assert quantized_names(ragtile.load("out.safetensors")) == in_blocks
    assert "transformer_blocks.0.norm1.linear.weight" in in_blocks


def test_a_unet_loads_as_the_report_says():
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=40,
        layers_per_block=1,
    )
    unet.bfloat16().save_pretrained("unet", max_shard_size="500KB")
    report = convert("unet", "out.safetensors", "mxfp8 --set attn1=nvfp4 --include conv_in")
    ours = eval(re.search(r"Load it with (.*\)), and", report)[1])
    unet.load_state_dict(decoded("out.safetensors"))
    inputs = torch.randn(1, 4, 8, 8).bfloat16(), 5, torch.randn(1, 3, 40).bfloat16()
    found, expected = (model(*inputs).sample.float() for model in (ours, unet))
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("destination", "format"), [("out", "nvfp4"), ("out.safetensors", "mxfp4")]
)
def test_what_diffusers_would_not_open_is_refused_with_the_route(flux, destination, format):
    result = run("FLUX.1-dev", destination, format)
    assert (result.exit_code, Path(destination).exists()) == (1, False)
    assert "only from one file, in mxfp8 or nvfp4 or fp8" in result.stderr
    assert "such as out.safetensors" in result.stderr


def test_a_class_that_has_no_single_file_is_refused():
    diffusers.PixArtTransformer2DModel(2, 8, num_layers=1, cross_attention_dim=16).save_pretrained(
        "in"
    )
    error = run("in", "out.safetensors", "nvfp4").stderr
    assert "cannot load a PixArtTransformer2DModel from a single file" in error
    assert "--target comfyui" in error


def test_a_pipeline_in_fp8_is_decoded_to_one_that_opens(flux):
    flux.transformer.to(torch.float8_e4m3fn).save_pretrained("FLUX.1-dev/transformer")
    convert("FLUX.1-dev", "out", "bf16")
    assert {tensor.dtype for tensor in stored(Path("out/transformer")).values()} == {torch.bfloat16}
    opened = type(flux.transformer).from_pretrained("out/transformer", dtype=torch.bfloat16)
    torch.testing.assert_close(opened.state_dict(), flux.transformer.bfloat16().state_dict())


def test_the_manuals_table():
    assert readers_by_the_manual("diffusers") == {format: ["diffusers"] for format in FORMATS}
