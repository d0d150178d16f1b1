"""`save_pretrained` keeps all that the checkpoint had, under the names that it had."""

import copy
import json
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import ragtile
import torch
import transformers
from checkpoints import assert_same_bytes, convert, marker, stored, values, weight, write_json
from lora import adapter_weights, lora_config, randomize
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import save_file
from sweep import decoded_model
from tiny_models import CLASSES, logits, tiny_model, typical_error


def published(folder, kind="qwen3_moe", **changes):
    if kind not in CLASSES:
        pytest.skip(f"this version of transformers lacks {kind}")
    tiny_model(kind, **changes).save_pretrained(folder)
    return folder


def rewrite(folder, change):
    save_file(change(stored(folder)), folder / "model.safetensors")


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bytes(actual[name], tensor)


@pytest.mark.parametrize(
    "kind", ["kimi_k25", "deepseek_v4", "mixtral", "nomic_bert", "qwen3_vl_moe", "llava"]
)
def test_every_tensor_keeps_its_name_and_its_bytes(tmp_path, kind):
    source = published(tmp_path / "in", kind)
    if kind == "kimi_k25":  # transformers itself saves it under other names than the published.
        rewrite(source, lambda tensors: {as_moonshot_names(n): t for n, t in tensors.items()})
    convert(source, tmp_path / "out", "mxfp8 --exclude layers.1")
    from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored(tmp_path / "saved"), stored(tmp_path / "out"))


def as_moonshot_names(name):
    return name.replace("language_model.model.blocks.", "language_model.model.layers.")


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_what_the_model_does_not_use_outlives_the_source(tmp_path, format):
    source = published(tmp_path / "in", tie_word_embeddings=True)
    extras = {
        "mtp.norm.weight": weight(128),
        "mtp.layers.0.self_attn.q_proj.weight": weight(128, 128),
    }
    extras |= {f"model.layers.0.self_attn.{p}_proj.{p}_scale": torch.tensor(0.03) for p in "kv"}
    rewrite(
        source,
        lambda old: old | extras | {"lm_head.weight": old["model.embed_tokens.weight"].clone()},
    )
    convert(source, tmp_path / "out", "nvfp4")
    expected = stored(tmp_path / "out"), marker(tmp_path / "out")
    model = from_pretrained(source if format else tmp_path / "out", format=format)
    for folder in (source, tmp_path / "out"):
        shutil.rmtree(folder)
    copy.deepcopy(model).save_pretrained(tmp_path / "saved")
    saved = stored(tmp_path / "saved")
    assert saved.keys() == expected[0].keys() > {"lm_head.weight", "mtp.norm.weight"}
    assert_same_tensors(*({n: t[n] for n in t if "global" not in n} for t in (saved, expected[0])))
    assert marker(tmp_path / "saved").items() >= expected[1].items()


def test_an_unused_layer_in_a_foreign_format_is_kept_and_a_used_one_is_refused(tmp_path):
    convert(published(tmp_path / "in", "llama"), out := tmp_path / "out", "mxfp8")
    codes = torch.arange(64, dtype=torch.int32).view(8, 8)
    rewrite(out, lambda tensors: tensors | {"mtp.0.a.qweight": codes})
    from_pretrained(out).save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored(tmp_path / "saved"), stored(out))
    rewrite(out, lambda tensors: tensors | {"lm_head.qweight": codes.clone()})
    with pytest.raises(ValueError, match=r"lm_head\.qweight"):
        from_pretrained(out)


def test_saving_over_the_folder_that_the_model_came_from(tmp_path, monkeypatch):
    published(tmp_path / "in")
    tensors = stored(tmp_path / "in") | {"mtp.norm.weight": weight(128)}
    (tmp_path / "in/model.safetensors").unlink()
    shards = {name: "mtp.safetensors" if "mtp" in name else "all.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, tmp_path / "in" / shard)
    write_json(tmp_path / "in/model.safetensors.index.json", {"weight_map": shards})
    monkeypatch.chdir(tmp_path / "in")
    model = from_pretrained(".", format="nvfp4")
    write_json(Path("hf_quant_config.json"), {"quantization": {"quant_algo": "FP8"}})
    model.save_pretrained(".")
    names = {path.name for path in Path().iterdir()}
    assert names == {"config.json", "generation_config.json", "model.safetensors"}
    assert "mtp.norm.weight" in stored(Path())
    assert torch.equal(logits(from_pretrained(".")), logits(model))


def test_saving_over_links_leaves_their_files_alone(tmp_path):
    """The hub's cache is made of such links."""
    source, before = published(tmp_path / "in"), stored(tmp_path / "in")
    (tmp_path / "snapshot").mkdir()
    for path in source.iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(f"../in/{path.name}")
    model = from_pretrained(tmp_path / "snapshot", format="mxfp4")
    model.save_pretrained(tmp_path / "snapshot")
    assert_same_tensors(stored(source), before)
    assert torch.equal(logits(from_pretrained(tmp_path / "snapshot")), logits(model))


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    model, other = (from_pretrained(published(tmp_path / n), format="nvfp4") for n in "ab")
    state, before = other.state_dict(), logits(model)
    model.save_pretrained(tmp_path / "saved", state_dict=state)
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(other))
    assert torch.equal(logits(model), before)
    assert state.keys() == other.state_dict().keys()

    model.save_pretrained(
        tmp_path / "part", True, {n: t for n, t in state.items() if "layers.1" not in n}
    )
    assert set(stored(tmp_path / "part")) == {
        n for n in stored(tmp_path / "saved") if "layers.1" not in n
    }
    with pytest.raises(ValueError, match="is gone"):
        model.save_pretrained(
            tmp_path / "saved", state_dict={f"module.{n}": t for n, t in state.items()}
        )


@pytest.mark.parametrize("by_peft", [False, True])
def test_a_given_state_dict_is_what_an_adapter_saves(tmp_path, by_peft):
    model = from_pretrained(published(tmp_path / "in"), format="nvfp4")
    if by_peft:
        model = peft.get_peft_model(model, lora_config())
    else:
        model.add_adapter(lora_config())
    state = {name: torch.full_like(t, 0.5) for name, t in adapter_weights(model).items()}
    model.save_pretrained(tmp_path / "saved", state_dict=state)
    saved = stored(tmp_path / "saved")
    assert len(saved) == len(state)
    assert all((tensor == 0.5).all() for tensor in saved.values())


def test_several_adapters_are_saved_over_their_folder_with_its_card(tmp_path):
    base = from_pretrained(published(tmp_path / "in"), format="nvfp4")
    model = peft.get_peft_model(copy.deepcopy(base), lora_config())
    model.add_adapter("other", lora_config(r=2))
    model.save_pretrained(saved := tmp_path / "saved")
    (saved / "README.md").write_text("My own words.")
    randomize(model).save_pretrained(saved, safe_serialization=False)
    assert "My own words." in (saved / "README.md").read_text()
    model.set_adapter("other")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, saved / "other")), logits(model))


def test_pushing_uploads_the_saved_files(tmp_path, monkeypatch):
    model, commits = from_pretrained(published(tmp_path / "in"), format="nvfp4"), {}

    def commit(_, repo_id, operations, **options):
        commits[repo_id] = {operation.path_in_repo for operation in operations}

    def create(_, name, **options):
        return huggingface_hub.RepoUrl(f"https://huggingface.co/me/{name}")

    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", create)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_commit", commit)
    monkeypatch.setattr(
        huggingface_hub.ModelCard, "load", lambda *_, **__: huggingface_hub.ModelCard("")
    )
    model.save_pretrained(tmp_path / "mine", push_to_hub=True)
    assert commits == {"me/mine": {path.name for path in (tmp_path / "mine").iterdir()}}


def test_what_transformers_would_misread_stays_refused_when_the_config_is_saved_again(tmp_path):
    model = from_pretrained(published(tmp_path / "in", "nomic_bert"), format="nvfp4")
    for save in (model.save_pretrained, model.config.save_pretrained):
        save(tmp_path / "saved")
        with pytest.raises(
            ValueError, match=r"ragtile\.integrations\.transformers\.from_pretrained"
        ):
            type(model).from_pretrained(tmp_path / "saved")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved", config=config)), logits(model))


@pytest.mark.parametrize(
    ("kind", "format", "changes"),
    [
        ("qwen3_moe", "fp8_128x128", {"moe_intermediate_size": 192}),
        ("granitemoe", "nvfp4", {}),
        ("gpt_oss", "mxfp4", {}),
        ("llama4_text", "mxfp8", {}),
        ("qwen3_vl_moe", "nvfp4", {}),
        ("nemotron_h", "mxfp4", {}),
    ],
)
def test_a_dequantized_model_is_a_plain_one(tmp_path, device, kind, format, changes):
    source = published(tmp_path / "in", kind, **changes)
    rewrite(
        source, lambda tensors: tensors | {"mtp.layers.0.self_attn.q_proj.weight": weight(128, 128)}
    )
    convert(source, tmp_path / "out", format)
    model = from_pretrained(tmp_path / "out", device_map=device).dequantize()
    expected = decoded_model(type(model), source, tmp_path / "out")
    assert [type(module) for module in model.modules()] == list(map(type, expected.modules()))
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert typical_error(logits(model), logits(expected)) < 1e-3

    model.save_pretrained(saved := tmp_path / "saved")
    assert not json.loads((saved / "config.json").read_text()).keys() & {
        "quantization_config",
        "transformers_weights",
    }
    assert_same_tensors(type(model).from_pretrained(saved).state_dict(), expected.state_dict())
    draft = ragtile.load(tmp_path / "out")[name := "mtp.layers.0.self_attn.q_proj.weight"]
    assert torch.equal(
        stored(saved)[name], values(draft) if isinstance(draft, ragtile.Quantized) else draft
    )


def test_an_adapter_is_merged_into_a_dequantized_model(tmp_path):
    base = from_pretrained(published(tmp_path / "in"), format="nvfp4", formats={"*": "nvfp4"})
    model = randomize(peft.get_peft_model(base, lora_config()), 0.05)
    expected = logits(model)
    model.dequantize(torch.bfloat16)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.dtype == torch.bfloat16
    assert typical_error(logits(merged), expected) < 0.03
