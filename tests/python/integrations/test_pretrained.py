"""A model from `from_pretrained` does what any transformers model does."""

import copy
import json
import pickle

import peft
import pytest
import ragtile
import torch
from checkpoints import assert_same_bytes, convert, marker, stored, write_json
from lora import lora_config
from manual import run_recipe
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import save_file
from sweep import FORMATS, assert_runs_as, decoded_model
from tiny_models import inputs_for, logits, tiny_model, typical_error


@pytest.fixture
def source(tmp_path, request):
    tiny_model(getattr(request, "param", "qwen3_moe")).save_pretrained(tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def converted(source, tmp_path):
    convert(source, tmp_path / "out", "nvfp4")
    return tmp_path / "out"


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bytes(actual[name].cpu(), tensor.cpu())


def test_a_static_cache_gives_the_same_tokens(converted, device):
    model = from_pretrained(converted, device_map=device, dtype=torch.float32)
    tokens = torch.arange(3, 11, device=device)[None]
    output = run_recipe("models.md", "cache_implementation", model=model, tokens=tokens)["output"]
    assert torch.equal(output, model.generate(tokens, max_new_tokens=32))


def test_it_generates_what_its_logits_predict(converted, device):
    settings = converted / "generation_config.json"
    write_json(settings, json.loads(settings.read_text()) | {"max_new_tokens": 5})
    model = from_pretrained(converted, device_map=device)
    prompt = inputs_for(model)["input_ids"]
    result = model.generate(prompt, return_dict_in_generate=True, output_logits=True)
    at_once = model(result.sequences[:, :-1]).logits[:, -5:]
    assert result.sequences.shape == (2, prompt.shape[1] + 5)
    assert typical_error(torch.stack(result.logits, 1).flatten(0, 1), at_once.flatten(0, 1)) < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_to_casts_only_what_is_not_quantized(converted, device, dtype):
    model = from_pretrained(converted)
    expected, before = logits(model), copy.deepcopy(model.state_dict())
    model.to(device, dtype)
    after = model.state_dict()
    codes = [name for name, tensor in before.items() if not tensor.is_floating_point()]
    assert codes
    assert_same_tensors(*({name: state[name] for name in codes} for state in (after, before)))
    assert (model.dtype, model.device.type) == (dtype, device.type)
    assert typical_error(logits(model), expected) < 0.05  # A cast flips some FP8 activations.
    assert from_pretrained(converted, dtype=dtype).dtype == dtype


def test_layers_can_be_offloaded_and_saved(converted, tmp_path, device):
    main = 0 if device.type == "cuda" else "cpu"
    places = dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), main
    )
    places |= {"model.layers.0": main, "model.layers.1": "disk"}
    model = from_pretrained(converted, device_map=places, offload_folder=tmp_path / "offload")
    assert model.model.layers[1].mlp.experts.down_proj_data.is_meta
    assert torch.equal(logits(model), logits(from_pretrained(converted, device_map=device)))
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored(tmp_path / "saved"), stored(converted))


def test_an_automatic_device_map_counts_the_quantized_sizes(converted):
    room = int(1.5 * from_pretrained(converted).get_memory_footprint())
    model = from_pretrained(converted, device_map="auto", max_memory={"cpu": room})
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}


def test_the_footprint_is_that_of_the_file(converted):
    size = sum(tensor.nbytes for tensor in stored(converted).values())
    assert from_pretrained(converted).get_memory_footprint() == pytest.approx(size, rel=0.01)


def test_a_state_dict_and_a_copy_hold_the_whole_model(converted, tmp_path):
    model = from_pretrained(converted)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.zero_()
    other.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert torch.equal(logits(other), logits(model))
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "source", ["qwen3_moe", "granitemoe", "gpt_oss", "llama4_text", "llava"], indirect=True
)
def test_quantizing_while_loading_and_saving_is_converting(source, tmp_path, format):
    convert(source, tmp_path / "out", format)
    model = from_pretrained(source, format=format)
    assert_same_tensors(model.state_dict(), from_pretrained(tmp_path / "out").state_dict())
    model.save_pretrained(tmp_path / "saved")
    assert marker(tmp_path / "saved") == marker(tmp_path / "out")
    assert stored(tmp_path / "saved").keys() == stored(tmp_path / "out").keys()
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


def test_include_and_exclude(source):
    model = from_pretrained(source, format="mxfp8", include="lm_head", exclude=["layers.0"])
    assert isinstance(model.lm_head, ragtile.nn.QuantizedLinear)
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.float32
    assert model.model.layers[1].mlp.experts.down_proj.format == "mxfp8"


@pytest.mark.parametrize("source", ["qwen3_moe", "gpt_oss", "llama4_text"], indirect=True)
def test_it_compiles_whole(converted, device):
    torch.compiler.reset()
    model = from_pretrained(converted, device_map=device)
    expected = logits(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert typical_error(logits(model), expected) < 0.01


def test_weights_that_cannot_run_are_decoded_with_a_warning(source, tmp_path):
    convert(source, tmp_path / "out", "mxfp8 --include embed_tokens")
    with pytest.warns(UserWarning, match="model.embed_tokens.weight, are decoded"):
        model = from_pretrained(tmp_path / "out")
    assert_runs_as(model, decoded_model(type(model), source, tmp_path / "out"), "mxfp8")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "has no quantized weights; .* give a format"),
        ({"format": "int4"}, ValueError, "int4"),
        ({"exclude": ["lm_head"]}, ValueError, "need a format"),
        ({"format": "mxfp8", "method": "search"}, ValueError, "mxfp8 has no search"),
        ({"method": "search"}, ValueError, "method is 'search'; .* needs a format"),
        ({"format": "mxfp8", "exclude": ["nothing"]}, ValueError, "matches no tensor"),
        ({"format": "mxfp8", "tp_size": 2}, TypeError, "does not take tp_size"),
        ({"format": "mxfp8", "tp_plan": "auto"}, TypeError, "does not take tp_plan"),
        ({"format": "mxfp8", "hidden_size": 256}, ValueError, "does not fit Qwen3MoeForCausalLM"),
    ],
)
def test_bad_options(source, options, error, message):
    with pytest.raises(error, match=message):
        from_pretrained(source, **options)


def test_a_checkpoint_that_lacks_an_expert_is_refused(converted):
    tensors = {name: part for name, part in stored(converted).items() if "experts.2." not in name}
    save_file(tensors, converted / "model.safetensors")
    with pytest.raises(ValueError, match="does not fit"):
        from_pretrained(converted)


def test_a_layer_under_an_unknown_name_is_refused(converted):
    tensors = {name.replace("o_proj", "wo"): part for name, part in stored(converted).items()}
    save_file(tensors, converted / "model.safetensors")
    with pytest.raises(ValueError, match=r"nothing for .*o_proj.* no place for .*wo\."):
        from_pretrained(converted)


@pytest.mark.parametrize("source", ["gpt_oss"], indirect=True)
@pytest.mark.parametrize("lost", ["o_proj.bias", "down_proj_bias"])
def test_a_missing_bias_is_refused(converted, lost):
    tensors = {name: part for name, part in stored(converted).items() if lost not in name}
    save_file(tensors, converted / "model.safetensors")
    with pytest.raises(ValueError, match=f"nothing for .*{lost}"):
        from_pretrained(converted)


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        ("qwen3_moe", "model.layers.1.self_attn.q_proj"),
        ("qwen3_moe", "model.layers.0.mlp.experts"),
        ("qwen3_moe", "model.layers.1."),
        ("qwen3_moe", "model.norm"),
        ("qwen3_moe", "lm_head"),
        ("gemma2", "model.embed_tokens"),
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias"),
    ],
    indirect=["source"],
)
def test_no_layer_is_made_up(source, converted, lost):
    for folder, format in ((converted, None), (source, "mxfp8")):
        tensors = {name: part for name, part in stored(folder).items() if lost not in name}
        save_file(tensors, folder / "model.safetensors")
        with pytest.raises(ValueError, match=f"nothing for {lost}"):
            from_pretrained(folder, format=format)


def test_an_adapters_folder_is_named_as_one(converted, tmp_path):
    peft.get_peft_model(from_pretrained(converted), lora_config()).save_pretrained(tmp_path / "a")
    with pytest.raises(ValueError, match=f"is a PEFT adapter .*{converted}"):
        from_pretrained(tmp_path / "a")


@pytest.mark.parametrize("source", ["bart"], indirect=True)
def test_an_older_folder_gives_its_generation_settings_and_its_dtype(source):
    (source / "generation_config.json").unlink()
    settings = json.loads((source / "config.json").read_text()) | {"num_beams": 4}
    del settings["dtype"]
    write_json(source / "config.json", settings)
    model = from_pretrained(source, format="mxfp8", config=str(source))
    assert (model.generation_config.num_beams, model.dtype) == (4, torch.float32)


@pytest.mark.parametrize("source", ["gemma2"], indirect=True)
def test_tied_weights_can_be_offloaded(converted, tmp_path):
    places = dict.fromkeys(("model.embed_tokens", "lm_head"), "disk")
    places |= dict.fromkeys(("model.layers", "model.norm", "model.rotary_emb"), "cpu")
    tokens = torch.arange(8)[None]
    expected = from_pretrained(converted)(tokens).logits
    for device_map in (places, "cpu"):
        model = from_pretrained(converted, device_map=device_map, offload_folder=tmp_path / "disk")
        assert torch.equal(model(tokens).logits, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("source", ["llama4_text"], indirect=True)
def test_llama_4s_separate_experts_are_saved_as_they_came(converted, tmp_path):
    from_pretrained(converted).save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored(tmp_path / "saved"), stored(converted))


def test_only_the_whole_model_can_be_saved(converted, tmp_path):
    model = from_pretrained(converted)
    with pytest.raises(ValueError, match="cannot be saved alone"):
        model.model.save_pretrained(tmp_path / "saved")
    del model.model.layers[1]
    with pytest.raises(ValueError, match=r"its quantized model\.layers\.1.* is gone"):
        model.save_pretrained(tmp_path / "saved")


OWN_CODE = """
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

class Direct(LlamaMLP):
    def forward(self, x):
        x = x @ self.up_proj.weight.T * self.gate_proj(x)
        return x @ self.down_proj.weight.data.float().T

class Generator(transformers.LlamaForCausalLM):
    pass

class Mine(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp = Direct(config)
"""


@pytest.mark.parametrize("source", ["llama"], indirect=True)
def test_a_models_own_code_may_use_its_weights_directly(source, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    (source / "own.py").write_text(OWN_CODE)
    classes = {"AutoModelForCausalLM": "own.Generator", "AutoModel": "own.Mine"}
    classes["AutoTokenizer"] = ["own.Tokenizer", None]
    settings = json.loads((source / "config.json").read_text())
    write_json(source / "config.json", settings | {"architectures": ["Mine"], "auto_map": classes})
    convert(source, tmp_path / "out", "mxfp8")
    with pytest.warns(UserWarning, match=r"the model uses weight\.data"):
        model = from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(model).__name__ == "Mine"
    assert_runs_as(model, decoded_model(type(model), source, tmp_path / "out"), "mxfp8")


@pytest.mark.parametrize("source", ["llama"], indirect=True)
def test_code_in_another_repository_comes_from_the_given_cache(source, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "cache/models--someone--code", "a" * 40
    code = OWN_CODE + "class Settings(transformers.LlamaConfig): pass"
    for name, text in {"refs/main": commit, f"snapshots/{commit}/far.py": code}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    classes = {"AutoConfig": "Settings", "AutoModelForCausalLM": "Generator"}
    own = {"auto_map": {auto: f"someone/code--far.{name}" for auto, name in classes.items()}}
    write_json(source / "config.json", json.loads((source / "config.json").read_text()) | own)
    access = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    model = from_pretrained(source, format="mxfp8", trust_remote_code=True, **access)
    assert (type(model).__name__, type(model.config).__name__) == ("Generator", "Settings")
