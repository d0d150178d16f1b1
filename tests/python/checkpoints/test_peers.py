"""Our files in the real loaders, and their files in ours."""

import json

import pytest
import ragtile
import torch
from checkpoints import (
    FORMATS,
    assert_same_bytes,
    convert,
    marker,
    quantized_names,
    stored,
    values,
    weight,
    write_model,
)
from safetensors.torch import save_file

transformers = pytest.importorskip("transformers")
compressed_tensors = pytest.importorskip("compressed_tensors")
kitchen = pytest.importorskip("comfy_kitchen.tensor")

SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
KITCHEN_LAYOUTS = {
    "nvfp4": "TensorCoreNVFP4Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "float8_e4m3fn": "TensorCoreFP8Layout",
}
TOKENS = torch.arange(16)[None]


def new_model(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def from_pretrained(folder, **options):
    """An Auto class would load it on ragtile, if another test has imported the integration."""
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
        type(transformers.AutoConfig.from_pretrained(folder))
    ]
    model, problems = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(problems.values())
    return model


def assert_within_rounding(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        *(("llama", {"tie_word_embeddings": True}, format) for format in FORMATS),
        ("llama", {}, "mxfp8 --include lm_head --include embed_tokens --exclude layers.0"),
        ("llama", {}, "nvfp4 --method search"),
        ("llama", {}, "mxfp4 --method search"),
        ("llama", {"intermediate_size": 72}, "mxfp4"),
        ("qwen3_moe", MOE, "fp8_128x128"),
        ("qwen3_moe", MOE, "mxfp4 --set *=mxfp4"),
        ("mixtral", {"num_local_experts": 3}, "fp8_128x128"),
    ],
)
@torch.no_grad()
def test_transformers_runs_our_weights(tmp_path, kind, settings, options):
    original, folder = new_model(kind, **settings), tmp_path / "out"
    original.save_pretrained(tmp_path / "in", max_shard_size="200KB")
    convert(tmp_path / "in", folder, options)
    ours = ragtile.load(folder)
    ours |= {name: ragtile.dequantize(ours[name]) for name in quantized_names(ours)}
    expected = type(original).from_pretrained(None, config=original.config, state_dict=ours)

    if "128x128" in options:  # which would otherwise stay FP8 where there is a GPU
        config = transformers.FineGrainedFP8Config(**marker(folder), dequantize=True)
        model = from_pretrained(folder, quantization_config=config)
    else:
        model = from_pretrained(folder)

    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits, rtol=0, atol=0.02)
    for name, parameter in expected.named_parameters():
        assert_within_rounding(model.get_parameter(name), parameter)


@pytest.mark.parametrize("options", ["", "--exclude experts", "--exclude layers.1"])
def test_block_fp8_fits_the_modules_that_transformers_uses_on_a_gpu(tmp_path, options):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = new_model("qwen3_moe", **MOE, hidden_size=576, head_dim=64, mlp_only_layers=[0])
    model.model.layers[0].mlp.gate = torch.nn.Linear(576, 3, bias=False)  # beside gate_proj
    folder = tmp_path / "out"
    convert(write_model(tmp_path / "in", model.state_dict()), folder, f"fp8_128x128 {options}")

    config = transformers.FineGrainedFP8Config(**marker(folder))
    replace_with_fp8_linear(model, config.modules_to_not_convert, config, pre_quantized=True)

    def shapes(tensors):
        return {name: tensor.shape for name, tensor in tensors.items()}

    assert shapes(model.state_dict()) == shapes(stored(folder))


@pytest.mark.parametrize(
    "options",
    [
        *FORMATS[1:],
        *("mxfp4 --calibration {}", "nvfp4 --calibration {}"),
        *("int4_g32", "int4_g128 --asymmetric --calibration {}"),
    ],
)
def test_compressed_tensors_decodes_our_experts(tmp_path, options):
    from calibration import random_text, save_tokenizer
    from compressed_tensors.compressors import BaseCompressor

    new_model("mixtral", num_local_experts=2).save_pretrained(tmp_path / "in")
    save_tokenizer(tmp_path / "in")
    folder, text = tmp_path / "out", tmp_path / "text.txt"
    text.write_text(random_text(200))
    convert(tmp_path / "in", folder, f"{options.format(text)} --exclude self_attn")
    config = compressed_tensors.QuantizationConfig.model_validate(marker(folder))
    compressor = BaseCompressor.get_value_from_registry(config.format)
    scheme, on_disk, ours = config.config_groups["group_0"], stored(folder), ragtile.load(folder)

    assert len(quantized_names(ours)) == 12
    for name in quantized_names(ours):
        layer = name.removesuffix("weight")
        parts = {part: on_disk[layer + part] for part in compressor.compression_param_names(scheme)}
        assert_within_rounding(compressor.decompress(parts, scheme)["weight"], values(ours[name]))


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16", "MXFP8A16"])
@torch.no_grad()
def test_we_read_what_compressed_tensors_writes(tmp_path, preset):
    model = new_model("llama")
    config = compressed_tensors.QuantizationConfig(
        config_groups={preset: ["Linear"]}, ignore=["lm_head"]
    )
    compressed_tensors.quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.copy_(torch.randint_like(parameter, -7, -4).exp2())
        elif name.endswith("weight_global_scale"):
            parameter.fill_(1.3)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)

    ours = ragtile.load(tmp_path)
    assert len(quantized_names(ours)) == 14
    for name in quantized_names(ours):
        assert_within_rounding(values(ours[name]), model.get_parameter(name))


def test_gpt_oss_experts_are_those_that_transformers_reads(tmp_path):
    model = new_model("gpt_oss", num_local_experts=3, num_experts_per_tok=2, intermediate_size=96)
    tensors = model.state_dict()
    experts = [name for name in tensors if name.endswith("_proj")]
    for name in experts:
        count, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, n, k // 32, 16)).byte()
        tensors[f"{name}_scales"] = torch.randint(115, 125, (count, n, k // 32)).byte()
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    folder = write_model(tmp_path / "model", tensors, config=config)

    ours = ragtile.load(folder)
    theirs = from_pretrained(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))

    assert ours.keys() == theirs.state_dict().keys()
    assert len(experts) == 4
    for name in experts:
        assert ours[name].format == "mxfp4"
        assert torch.equal(ragtile.dequantize(ours[name]), theirs.get_parameter(name).mT)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(256, 128), (130, 71)])
def test_our_comfyui_file_holds_comfy_kitchens_tensors(tmp_path, format, shape):
    x, folder = weight(*shape).float(), tmp_path / "out"
    convert(write_model(tmp_path / "in", {"a.weight": x}), folder, f"{format} --target comfyui")
    theirs = kitchen.QuantizedTensor.from_float(x, KITCHEN_LAYOUTS[format])

    on_disk, expected = stored(folder), theirs.state_dict("a.weight")
    assert json.loads(on_disk.pop("a.comfy_quant").numpy().tobytes())["format"] == format
    assert on_disk.keys() == expected.keys()
    for name, tensor in expected.items():
        assert on_disk[name].dtype == tensor.dtype
        assert_same_bytes(on_disk[name], tensor)
    assert_within_rounding(values(ragtile.load(folder)["a.weight"]), theirs.dequantize())


def test_comfy_kitchen_decodes_what_the_search_wrote(tmp_path):
    x, folder = weight(130, 71).float(), tmp_path / "out"
    source = write_model(tmp_path / "in", {"a.weight": x})
    convert(source, folder, "nvfp4 --target comfyui --method search")
    on_disk, layout = stored(folder), KITCHEN_LAYOUTS["nvfp4"]
    params = kitchen.get_layout_class(layout).Params(
        scale=on_disk["a.weight_scale_2"],
        block_scale=on_disk["a.weight_scale"],
        orig_dtype=x.dtype,
        orig_shape=x.shape,
    )
    theirs = kitchen.QuantizedTensor(on_disk["a.weight"], layout, params).dequantize()
    assert_within_rounding(theirs, values(ragtile.quantize(x, "nvfp4", method="search")))


def test_we_read_a_mixed_file_of_comfy_kitchens_tensors(tmp_path):
    x, tensors, expected = weight(130, 72).float(), {}, {}
    for format, layout in KITCHEN_LAYOUTS.items():
        theirs = kitchen.QuantizedTensor.from_float(x, layout)
        tensors |= theirs.state_dict(f"{format}.weight")
        expected[f"{format}.weight"] = theirs.dequantize()
    layers = {format: {"format": format} for format in KITCHEN_LAYOUTS}
    path = tmp_path / "mixed.safetensors"
    save_file(tensors, path, {"_quantization_metadata": json.dumps({"layers": layers})})

    ours = ragtile.load(path)

    assert [q.shape for q in ours.values()] == [(130, 72), (160, 96), (144, 80)]
    for name, tensor in expected.items():
        assert_within_rounding(values(ours[name])[:130, :72], tensor)
