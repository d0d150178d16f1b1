"""What the converter writes for other readers, beyond the sweep's default conversions."""

import json
from unittest import mock

import pytest
import ragtile
import torch
import transformers
from checkpoints import (
    assert_same_bytes,
    convert,
    marker,
    run,
    stored,
    values,
    weight,
    write_json,
    write_model,
)
from ragtile._checkpoints.misreadings import KNOWN_BY_NAME
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import save_file
from sweep import ADVICE, decoded_model, misreading, stock_outcome
from tiny_models import tiny_model


def saved(kind, folder, **changes):
    model = tiny_model(kind, **changes)
    model.save_pretrained(folder / "in")
    return type(model), folder / "in", folder / "out"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def without_transformers(source, out, options):
    with mock.patch("ragtile._cli.libraries.find_spec", return_value=None):
        assert "transformers is not installed" in convert(source, out, options)


@pytest.mark.parametrize("kind", KNOWN_BY_NAME)
def test_common_models_converted_without_transformers_load_in_it(tmp_path, kind):
    model_class, source, _ = saved(kind, tmp_path)
    for format in ("fp8_128x128", "mxfp4"):
        without_transformers(source, out := tmp_path / format, format)
        outcome = stock_outcome(decoded_model(model_class, source, out), out)
        assert outcome.startswith("right") or "partial FP8 blocks" in outcome


@pytest.mark.parametrize(
    ("kind", "changes", "format"),
    [
        ("granitemoe", {}, "nvfp4"),
        ("nomic_bert", {}, "fp8_128x128"),
        ("qwen3_moe", {}, "nvfp4"),
        ("llama", {"intermediate_size": 192}, "fp8_128x128"),
    ],
)
def test_other_models_converted_without_transformers_are_refused(tmp_path, kind, changes, format):
    model_class, source, out = saved(kind, tmp_path, **changes)
    without_transformers(source, out, format)
    with pytest.raises(ValueError, match=ADVICE):
        model_class.from_pretrained(out)
    assert transformers.AutoConfig.from_pretrained(out).model_type == kind
    assert type(from_pretrained(out)) is model_class


@pytest.mark.parametrize(
    ("kind", "changes", "format", "expected"),
    [
        ("granitemoe", {}, "nvfp4", "refused"),
        ("qwen3_moe", {}, "nvfp4", "refused"),
        ("llama", {"intermediate_size": 192}, "fp8_128x128", "right"),
    ],
)
def test_a_saved_model_is_read_or_refused_as_a_converted_one(
    tmp_path, kind, changes, format, expected
):
    model_class, source, out = saved(kind, tmp_path, **changes)
    from_pretrained(source, format=format).save_pretrained(out)
    assert stock_outcome(decoded_model(model_class, source, out), out).startswith(expected)


def test_a_refusal_does_not_pass_to_a_conversion_that_needs_none(tmp_path):
    model_class, source, out = saved("llama", tmp_path, intermediate_size=320)
    convert(source, tmp_path / "fp8", "fp8_128x128")
    assert "transformers_weights" in config_of(tmp_path / "fp8")
    convert(tmp_path / "fp8", out, "nvfp4")
    assert misreading(decoded_model(model_class, source, out), out) is None


def test_sharing_the_scales_of_partial_blocks_costs_no_accuracy(tmp_path):
    _, source, out = saved("llama", tmp_path, intermediate_size=704, hidden_size=192, head_dim=96)
    name = "model.layers.0.self_attn.o_proj.weight"
    original = weight(192, 192).float()
    original[:128, :128] = 0
    save_file(stored(source) | {name: original}, source / "model.safetensors")
    convert(source, out, "fp8_128x128")
    ours, usual = ragtile.load(out)[name], ragtile.quantize(original, "fp8_128x128")
    assert ours.scales.unique().numel() == 1
    assert (values(ours) - original).norm() < 1.02 * (values(usual) - original).norm()


@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp8", "mxfp4", "nvfp4"])
def test_a_stack_that_is_stored_as_layers_loads_as_the_stack(tmp_path, format):
    block = "model.layers.0.block_sparse_moe"
    tensors = {
        f"{block}.input_linear.weight": weight(3, 256, 256),
        f"{block}.output_linear.weight": weight(3, 256, 128),
    }
    source = write_model(tmp_path / "in", tensors, config={"name": "tensors"})
    for out in (tmp_path / "out", tmp_path / "out.safetensors"):
        convert(source, out, format)
        loaded = ragtile.load(out)
        assert loaded.keys() == tensors.keys()
        for name, original in tensors.items():
            assert torch.equal(values(loaded[name]), values(ragtile.quantize(original, format)))
    assert any(name.startswith(f"{block}.experts.2.up_proj.") for name in stored(tmp_path / "out"))


@pytest.mark.parametrize("place", ["self_attn.{0}_scale", "self_attn.{0}_proj.{0}_scale"])
def test_the_scales_of_the_cache_survive_with_their_scheme(tmp_path, place):
    model_class, source, out = saved("llama", tmp_path)
    convert(source, fp8 := tmp_path / "fp8", "fp8_128x128")
    names = [f"model.layers.{n}.{place.format(part)}" for n in range(2) for part in "kv"]
    scales = {name: torch.rand(1) / 100 + 0.01 for name in names}
    save_file(stored(fp8) | scales, fp8 / "model.safetensors")
    config = config_of(fp8)
    config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    write_json(fp8 / "config.json", config)

    convert(fp8, out, "nvfp4")

    for name, scale in scales.items():
        assert_same_bytes(stored(out)[name], scale)
    fp8_cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    assert marker(out)["kv_cache_scheme"].items() >= fp8_cache.items()
    if "_proj" in place:
        with pytest.raises(ValueError, match=ADVICE):
            model_class.from_pretrained(out)
    else:
        assert misreading(decoded_model(model_class, source, out), out) is None


def test_including_a_tied_head_names_the_cause(tmp_path):
    _, source, out = saved("llama", tmp_path, tie_word_embeddings=True)
    assert "tied to model.embed_tokens" in run(source, out, "nvfp4 --include lm_head").stderr
    with pytest.raises(ValueError, match="tied to"):
        from_pretrained(source, format="nvfp4", include=["lm_head"])


def test_one_shard_of_a_model_is_not_taken_for_all_of_it(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path / "in", max_shard_size="500KB")
    convert(min((tmp_path / "in").glob("*.safetensors")), tmp_path / "out", "nvfp4")
    with pytest.raises(ValueError, match="one shard"):
        type(model).from_pretrained(tmp_path / "out")


def test_the_class_for_a_multimodal_models_text_is_refused_too(tmp_path):
    _, source, out = saved("qwen3_5_moe", tmp_path)
    convert(source, out, "nvfp4")
    from_pretrained(out).save_pretrained(tmp_path / "saved")
    for folder in (out, tmp_path / "saved"):
        with pytest.raises(ValueError, match=ADVICE):
            transformers.Qwen3_5MoeForCausalLM.from_pretrained(folder)
    model = from_pretrained(out)
    (model.dequantize() or model).save_pretrained(tmp_path / "plain")
    assert "transformers_weights" not in (tmp_path / "plain/config.json").read_text()


def test_a_draft_layers_stacks_are_stored_as_the_others(tmp_path):
    model = tiny_model("qwen3_5_moe_text")
    tensors = model.state_dict()
    last = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.1.")}
    draft = {name.replace("model.layers.1", "mtp.layers.0"): t.clone() for name, t in last.items()}
    source = write_model(tmp_path / "in", tensors | draft, config=model.config.to_dict())
    convert(source, tmp_path / "out", "nvfp4")
    on_disk = stored(tmp_path / "out")
    for name in (name for name in on_disk if name.startswith("model.layers.1.")):
        assert_same_bytes(on_disk[name.replace("model.layers.1", "mtp.layers.0")], on_disk[name])
