"""Sources that are quantized already: `--format bf16`, and from one format to another."""

import json

import pytest
import ragtile
import torch
from checkpoints import assert_same_bytes, convert, run, stored, values, weight, write_model
from sweep import decoded_model
from tiny_models import tiny_model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", "int4_g32 --asymmetric"),
        ("mixtral", "fp8_128x128"),
        ("granitemoe", "nvfp4"),
        ("gpt_oss", "mxfp4"),
        ("gpt_oss", "fp8_128x128"),
        ("llama4_text", "nvfp4"),
        ("qwen3_vl_moe", "mxfp4"),
    ],
)
def test_a_decoded_model_has_the_originals_tensors_and_loads_without_ragtile(
    tmp_path, kind, options
):
    model = tiny_model(kind).bfloat16()
    model.save_pretrained(source := tmp_path / "in", max_shard_size="500KB")
    convert(source, first := tmp_path / "first", options)
    report = convert(first, out := tmp_path / "out", "bf16")
    assert "Decoded " in report

    def described(folder):
        return {name: (tensor.shape, tensor.dtype) for name, tensor in stored(folder).items()}

    assert described(out) == described(source)
    settings = [json.loads((folder / "config.json").read_text()) for folder in (out, source)]
    assert settings[0] == settings[1]
    expected = decoded_model(type(model), source, first).state_dict()
    torch.testing.assert_close(
        type(model).from_pretrained(out).state_dict(), expected, rtol=0, atol=0
    )


def test_stacks_that_a_second_conversion_keeps_are_turned_back(tmp_path):
    tiny_model("gpt_oss").save_pretrained(source := tmp_path / "in")
    convert(source, first := tmp_path / "first", "mxfp4")
    convert(first, tmp_path / "out", "nvfp4 --exclude experts")
    name = "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(stored(tmp_path / "out")[name], values(ragtile.load(first)[name]).mT)


@pytest.mark.parametrize("first", ["int4_g64 --asymmetric", "mxfp4", "nvfp4 --target comfyui"])
@pytest.mark.parametrize("format", ["nvfp4", "int4_g32", "mxfp8", "bf16"])
def test_four_bits_become_any_format(tmp_path, first, format):
    source = write_model(tmp_path / "in", {"a.weight": weight(32, 128)}, config={"size": 1})
    convert(source, tmp_path / "first.safetensors", first)
    report = convert(tmp_path / "first.safetensors", tmp_path / "out.safetensors", format)
    decoded = values(ragtile.load(tmp_path / "first.safetensors")["a.weight"])
    (found,) = ragtile.load(tmp_path / "out.safetensors").values()
    if format == "bf16":
        assert_same_bytes(found, decoded.bfloat16())
    else:
        torch.testing.assert_close(values(found), values(ragtile.quantize(decoded, format)))
        assert "it had quantized 1 of these" in report


def test_a_weight_that_has_its_format_already_is_copied(tmp_path):
    tensors = {"o_proj.weight": weight(128, 128), "mlp.experts.0.w2.weight": weight(8, 128)}
    source = write_model(tmp_path / "in", tensors, config={"size": 1})
    convert(source, tmp_path / "first", "int4_g32 --method search --exclude o_proj")
    convert(tmp_path / "first", tmp_path / "out", "int4_g32")
    before, after = stored(tmp_path / "first"), stored(tmp_path / "out")
    assert after.pop("o_proj.weight").dtype == torch.float8_e4m3fn
    for name in before.keys() - {"o_proj.weight"}:
        assert_same_bytes(after[name], before[name])


def test_there_must_be_something_to_decode(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": weight(4, 32)})
    assert "has no quantized weights to decode" in run(source, tmp_path / "out", "bf16").stderr
