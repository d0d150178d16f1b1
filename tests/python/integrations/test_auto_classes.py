"""transformers' own loaders, once the integration is imported."""

import json

import peft
import pytest
import ragtile
import torch
import transformers
from checkpoints import convert, marker, stored, write_json
from lora import lora_config, randomize
from manual import run_recipe
from ragtile.checkpoints import is_ours
from ragtile.integrations.transformers import RagtileConfig, from_pretrained
from releases import WRITTEN_BY_0_2
from safetensors.torch import save_file
from tiny_models import logits, tiny_model
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM


@pytest.fixture
def source(tmp_path, request):
    tiny_model(getattr(request, "param", "qwen3_moe")).save_pretrained(tmp_path / "in")
    return tmp_path / "in"


def test_the_recipe_quantizes_as_from_pretrained_does(source, tmp_path):
    model = run_recipe("models.md", "RagtileConfig(", name=source)["model"]
    expected = logits(from_pretrained(source, format="nvfp4", exclude=["layers.0"]))
    assert torch.equal(logits(model), expected)
    model.save_pretrained(tmp_path / "saved")
    for loader in (AutoModelForCausalLM, type(model)):
        again = loader.from_pretrained(tmp_path / "saved", quantization_config=RagtileConfig())
        assert torch.equal(logits(again), expected)


def test_one_configuration_serves_several_loads(source, device):
    config = RagtileConfig("mxfp4", activation_format="fp8_1x128")
    options = {"dtype": torch.bfloat16, "device_map": device}
    expected = from_pretrained(source, format="mxfp4", activation_format="fp8_1x128", **options)
    for _ in range(2):
        model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, **options)
        assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("source", ["nomic_bert"], indirect=True)
def test_a_file_that_transformers_would_misread_loads_on_ragtile(source, tmp_path):
    from_pretrained(source, format="nvfp4").save_pretrained(tmp_path / "out")
    model = AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    assert torch.equal(logits(model), logits(from_pretrained(tmp_path / "out")))


@pytest.mark.parametrize("source", ["qwen3_5_moe"], indirect=True)
def test_a_multimodal_models_text_loads_alone_and_is_saved_whole(source, tmp_path):
    convert(source, out := tmp_path / "out", "nvfp4")
    model = AutoModelForCausalLM.from_pretrained(out, quantization_config=RagtileConfig())
    assert not hasattr(model.model, "visual")
    assert torch.equal(logits(model), logits(from_pretrained(out)))
    model.save_pretrained(tmp_path / "saved")
    assert ragtile.load(tmp_path / "saved").keys() == ragtile.load(out).keys()
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


def test_an_adapters_folder_loads_with_its_base(source, tmp_path):
    convert(source, tmp_path / "out", "nvfp4")
    model = randomize(peft.get_peft_model(from_pretrained(tmp_path / "out"), lora_config()))
    model.save_pretrained(tmp_path / "adapter")
    again = AutoModelForCausalLM.from_pretrained(
        tmp_path / "adapter", quantization_config=RagtileConfig()
    )
    assert torch.equal(logits(again), logits(model))


def test_another_task_gets_a_new_head_and_nothing_else_that_is_new(source):
    options = {"quantization_config": RagtileConfig("mxfp8"), "num_labels": 3}
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(source, **options)
    assert isinstance(model.model.layers[0].self_attn.q_proj, ragtile.nn.QuantizedLinear)
    assert logits(model).shape == (2, 3)
    assert logits(model).isfinite().all()
    tensors = {name: part for name, part in stored(source).items() if name != "model.norm.weight"}
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(ValueError, match=r"nothing for model\.norm\.weight"):
        classifier.from_pretrained(source, **options)


def runs_on_ragtile(model):
    return any(isinstance(module, ragtile.nn.QuantizedModule) for module in model.modules())


@pytest.mark.parametrize(
    ("source", "format"),
    [
        ("llama", "nvfp4"),
        ("qwen3_moe", "fp8_128x128"),
        ("gpt_oss", "mxfp4"),
        ("qwen3_5_moe", "mxfp4"),
    ],
    indirect=["source"],
)
def test_what_ragtile_wrote_loads_on_ragtile(source, tmp_path, format):
    convert(source, tmp_path / "out", format)
    (expected := from_pretrained(tmp_path / "out")).save_pretrained(tmp_path / "saved")
    for folder in (tmp_path / "out", tmp_path / "saved"):
        assert marker(folder)["quantized_by"] == "ragtile"
        assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(expected))
    assert runs_on_ragtile(transformers.AutoModel.from_pretrained(tmp_path / "out"))
    # Training scripts pass this when they are not asked to quantize.
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=None)
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("how", ["converted", "saved"])
@pytest.mark.parametrize("name", ["granitemoe-nvfp4", "qwen3_moe-fp8_128x128", "gpt_oss-mxfp4"])
def test_the_unsigned_folders_of_release_0_2_load_on_ragtile(name, how):
    model = AutoModelForCausalLM.from_pretrained(WRITTEN_BY_0_2 / f"models/{name}-{how}")
    assert any(isinstance(module, ragtile.nn.Experts) for module in model.modules())


@pytest.mark.parametrize("source", ["llama"], indirect=True)
def test_transformers_keeps_the_loads_that_ask_for_it_and_the_files_of_others(source, tmp_path):
    convert(source, out := tmp_path / "out", "fp8_128x128")
    assert not runs_on_ragtile(transformers.LlamaForCausalLM.from_pretrained(out))
    own = transformers.FineGrainedFP8Config(dequantize=True)
    assert not runs_on_ragtile(AutoModelForCausalLM.from_pretrained(out, quantization_config=own))
    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]["quantized_by"]
    for kept in (["lm_head"], ["lm_head", "model.embed_tokens", "model.norm"]):
        config["quantization_config"]["modules_to_not_convert"] = kept
        write_json(out / "config.json", config)
        assert not runs_on_ragtile(AutoModelForCausalLM.from_pretrained(out))
    asked = AutoModelForCausalLM.from_pretrained(out, quantization_config=RagtileConfig())
    assert runs_on_ragtile(asked)


@pytest.mark.parametrize(
    "entries",
    [
        {"quant_method": "fbgemm_fp8"},
        {"quant_method": "eetq"},
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "static"}
        | {"weight_block_size": None},
    ],
)
def test_another_method_with_the_keys_of_release_0_2_is_not_ours(entries):
    assert not is_ours(entries | {"modules_to_not_convert": ["lm_head", "model.embed_tokens"]})


def test_a_state_whose_codes_were_cast_is_not_saved(source, tmp_path):
    model = from_pretrained(source, format="fp8_128x128")
    state = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    with pytest.raises(TypeError, match="_data was cast"):
        model.save_pretrained(tmp_path / "saved", state_dict=state)


def test_other_loads_are_left_to_transformers(source):
    assert not hasattr(AutoModelForCausalLM.from_pretrained(source), "hf_quantizer")
