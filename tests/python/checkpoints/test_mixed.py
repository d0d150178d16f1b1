"""A format for each layer: the default for experts in 4 bits, and `--set`."""

import re

import pytest
import ragtile
import torch
import transformers
from checkpoints import convert, marker, run, stored, values, weight, write_model
from ragtile.integrations.transformers import RagtileConfig, from_pretrained
from tiny_models import logits, tiny_model

FP8 = "fp8_128x128"
LAYERS = {
    "model.layers.0.self_attn.q_proj": 128,
    "model.layers.0.self_attn.k_proj": 128,
    "model.layers.0.mlp.shared_experts.down_proj": 128,
    "model.layers.0.mlp.experts.0.down_proj": 8,
    "model.layers.1.mlp.experts.0.down_proj": 8,
    "model.layers.1.mlp.gate": 128,
    "lm_head": 8,
}


def layers(folder, **rows):
    shapes = {name: rows.get(name.rpartition(".")[2], own) for name, own in LAYERS.items()}
    tensors = {f"{name}.weight": weight(own, 128) for name, own in shapes.items()}
    return write_model(folder, tensors, config={"model_type": "x"})


def formats_in(folder):
    tensors = ragtile.load(folder)
    return " ".join(getattr(tensors[f"{name}.weight"], "format", "-") for name in LAYERS)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("nvfp4", f"{FP8} {FP8} {FP8} nvfp4 nvfp4 - -"),
        ("int4_g32 --asymmetric --method search", f"{FP8} {FP8} {FP8} int4_g32 int4_g32 - -"),
        ("mxfp8", "mxfp8 mxfp8 mxfp8 mxfp8 mxfp8 - -"),
        ("mxfp4 --set *=mxfp4", "mxfp4 mxfp4 mxfp4 mxfp4 mxfp4 - -"),
        ("nvfp4 --exclude experts", "nvfp4 nvfp4 nvfp4 - - - -"),
        ("nvfp4 --include lm_head", f"{FP8} {FP8} {FP8} nvfp4 nvfp4 - nvfp4"),
        ("nvfp4 --set lm_head=mxfp8", f"{FP8} {FP8} {FP8} nvfp4 nvfp4 - mxfp8"),
        ("nvfp4 --set layers.1=mxfp8 --set self_attn=bf16", f"- - {FP8} nvfp4 mxfp8 - -"),
        ("nvfp4 --set mlp=mxfp4 --set layers.1=mxfp8 --set mlp=int4_g64 --exclude layers.0",
         "- - - - int4_g64 - -"),
        ("bf16 --set experts=nvfp4 --method search", "- - - nvfp4 nvfp4 - -"),
    ],
)  # fmt: skip
def test_each_layer_gets_its_format(tmp_path, options, expected):
    source = layers(tmp_path / "in")
    convert(source, tmp_path / "out", options)
    assert formats_in(tmp_path / "out") == expected
    originals = stored(source)
    for name, found in ragtile.load(tmp_path / "out").items():
        if isinstance(found, ragtile.Quantized):
            how = {"method": "search"} if "search" in options and found.format != FP8 else {}
            how["symmetric"] = "asymmetric" not in options or found.format == FP8
            wanted = ragtile.quantize(
                originals[name], found.format, global_scale=found.global_scale, **how
            )
            assert (values(found) - values(wanted)).norm() <= 0.01 * values(wanted).norm()


def test_layers_that_are_not_whole_blocks_stay_with_those_that_they_are_joined_to(tmp_path):
    report = convert(layers(tmp_path / "in", q_proj=192), tmp_path / "out", "nvfp4")
    assert formats_in(tmp_path / "out") == f"- - {FP8} nvfp4 nvfp4 - -"
    assert re.search(r"k_proj.* kept: .* not whole FP8 blocks", report)
    assert "vLLM, SGLang." in report


@pytest.mark.parametrize("options", ["--set q_proj=mxfp4", "--exclude k_proj"])
def test_it_says_that_servers_need_one_format_for_what_they_join(tmp_path, options):
    report = convert(layers(tmp_path / "in"), tmp_path / "out", f"nvfp4 {options}")
    assert "Read by: ragtile.\n" in report
    assert "vLLM and SGLang will refuse layers that they join" in report


@pytest.mark.parametrize("options", ["nvfp4 --set gate=mxfp8", f"{FP8} --include lm_head"])
def test_it_says_that_servers_leave_routers_and_some_heads_unquantized(tmp_path, options):
    report = convert(layers(tmp_path / "in"), tmp_path / "out", options)
    assert "Read by: ragtile.\n" in report
    assert re.search(r"vLLM and SGLang build most models with \S*(gate|lm_head)", report)


@pytest.mark.parametrize(("inner", "format"), [(128, FP8), (256, FP8), (384, FP8), (192, None)])
def test_llama_4s_experts_in_block_fp8_beside_another_format(tmp_path, inner, format):
    original = tiny_model("llama4_text", hidden_size=256, intermediate_size=inner)
    original.save_pretrained(source := tmp_path / "in")
    convert(source, tmp_path / "out", f"mxfp8 --set layers.0={FP8}")
    from_pretrained(source, format="mxfp8", formats={"layers.0": FP8}).save_pretrained(
        tmp_path / "saved"
    )
    for folder in ("out", "saved"):
        found, exact = (
            model.model.layers[0].feed_forward.experts
            for model in (from_pretrained(tmp_path / folder), original)
        )
        for name in ("gate_up_proj", "down_proj"):
            stack, expected = getattr(found, name), getattr(exact, name)
            assert getattr(stack, "format", None) == format
            stack = values(stack).mT if format else stack
            assert (stack.cpu() - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set q_proj", "--set is 'q_proj'; it must be PATTERN=FORMAT"),
        ("--set =mxfp8", "it must be PATTERN=FORMAT"),
        ("--set q_proj=fp4", "the format of 'q_proj' in --set is 'fp4'; it must be one of"),
        ("--set q_proj=fp8", "the format of 'q_proj' in --set is 'fp8'; it must be one of"),
        ("--set q=mxfp8", "--set 'q' matches no tensor"),
        ("--set q_proj=mxfp4 --target comfyui", "it must be one of mxfp8, nvfp4, fp8, bf16"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, options, message):
    result = run(layers(tmp_path / "in"), tmp_path / "out", f"nvfp4 {options}")
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"formats": {"a": "mxfp8"}}, ValueError, "formats needs a format"),
        ({"format": "nvfp4", "formats": {"a": "fp4"}}, ValueError, "format of 'a' in formats"),
        ({"format": "nvfp4", "formats": ["a=mxfp8"]}, TypeError, "must map patterns to formats"),
    ],
)
def test_bad_formats_in_python(options, error, message):
    with pytest.raises(error, match=message):
        RagtileConfig(**options)


@pytest.mark.parametrize("formats", [{}, {"layers.0": "mxfp8", "o_proj": "bf16"}])
def test_quantizing_while_loading_and_saving_are_converting(tmp_path, device, formats):
    tiny_model("mixtral").save_pretrained(source := tmp_path / "in")
    settings = "".join(f" --set {pattern}={format}" for pattern, format in formats.items())
    convert(source, out := tmp_path / "out", f"nvfp4{settings}")
    expected = logits(from_pretrained(out, device_map=device))
    model = from_pretrained(source, format="nvfp4", formats=formats, device_map=device)
    config = RagtileConfig("nvfp4", formats=formats)
    by_auto = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map=device
    )
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(by_auto), expected)
    model.save_pretrained(tmp_path / "saved")
    assert marker(tmp_path / "saved") == marker(out)
