"""The kinds of source and destination that `ragtile quantize` takes."""

import json
import re

import pytest
import ragtile
from checkpoints import (
    INDEX,
    contents,
    convert,
    quantized_names,
    run,
    weight,
    write_json,
    write_model,
)
from ragtile._checkpoints.files import destination
from ragtile.checkpoints import Checkpoint
from safetensors.torch import save_file
from sources import DIFFUSERS_WEIGHTS, add_files, files_in, write_pipeline


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def single(tmp_path):
    return write_model(tmp_path / "single", {"a.weight": weight(4, 32)})


@pytest.fixture
def sharded(tmp_path):
    return write_model(tmp_path / "in", {"a.weight": weight(4, 32)}, {"b.weight": weight(4, 32)})


def warnings_of(source, out):
    result = run(source, out, "nvfp4")
    assert result.exit_code == 0, result.stderr
    return "\n".join(re.findall(r"(?m)^warning: .*", result.stdout))


def error_of(source, out):
    result = run(source, out, "nvfp4")
    assert result.exit_code == 1
    assert not out.exists()
    return result.stderr


@pytest.mark.parametrize("denoiser", ["transformer", "unet"])
def test_a_pipeline_keeps_its_other_components(tmp_path, out, denoiser):
    source = tmp_path / "in"
    needed = write_pipeline(source, denoiser)
    (source / "vae").rename(tmp_path / "shared")
    (source / "vae").symlink_to(tmp_path / "shared")

    assert "the weights in text_encoder, vae were copied, not quantized" in warnings_of(source, out)

    assert files_in(out) == needed
    changed = {name for name in needed if (out / name).read_bytes() != (source / name).read_bytes()}
    assert changed == {f"{denoiser}/config.json", f"{denoiser}/{DIFFUSERS_WEIGHTS}"}
    assert quantized_names(ragtile.load(out)) == {"to_q.weight"}


def test_a_component_converts_alone(tmp_path, out):
    write_pipeline(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "whole", "nvfp4")
    assert "copied" not in warnings_of(tmp_path / "in/transformer", out)
    assert contents(out) == contents(tmp_path / "whole/transformer")


def test_a_pipeline_becomes_one_file_of_its_denoiser(tmp_path):
    write_pipeline(tmp_path / "in", "unet")
    out = tmp_path / "out.safetensors"
    assert "holds only the pipeline's unet" in warnings_of(tmp_path / "in", out)
    assert quantized_names(ragtile.load(out)) == {"to_q.weight"}


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
@pytest.mark.parametrize("index", [None, "index.fp16.json", "fp16.index.json"])
def test_a_variant_is_used_only_if_it_is_all_there_is(tmp_path, out, stem, index):
    source = tmp_path / "in"
    add_files(source, "tokenizer.json")
    shard = f"{stem}.fp16{'-00001-of-00002' if index else ''}.safetensors"
    save_file({"variant.weight": weight(4, 32)}, source / shard)
    if index:
        write_json(
            source / f"{stem}.safetensors.{index}", {"weight_map": {"variant.weight": shard}}
        )
    convert(source, out, "nvfp4")
    assert files_in(out) == files_in(source) | {"config.json"}
    assert quantized_names(ragtile.load(out)) == {"variant.weight"}

    save_file({"plain.weight": weight(4, 32)}, source / f"{stem}.safetensors")
    assert f"Not copied: {shard}" in convert(source, tmp_path / "plain", "nvfp4")
    assert files_in(tmp_path / "plain") == {f"{stem}.safetensors", "config.json", "tokenizer.json"}
    assert quantized_names(ragtile.load(tmp_path / "plain")) == {"plain.weight"}


@pytest.mark.parametrize(
    "names",
    [("model.bf16.safetensors", "model.fp16.safetensors"), ("ae.safetensors", "sd3.5.safetensors")],
)
def test_a_choice_of_weights_is_left_to_the_user(tmp_path, out, names):
    add_files(tmp_path / "in", *names)
    assert f"so name one file of {', '.join(names)}" in error_of(tmp_path / "in", out)


def test_an_index_stands_for_its_folder(sharded, tmp_path, out):
    add_files(sharded, "tokenizer.json", "pytorch_model.bin")
    convert(sharded, tmp_path / "whole", "nvfp4")
    convert(sharded / INDEX, out, "nvfp4")
    assert contents(out) == contents(tmp_path / "whole")
    assert (out / "tokenizer.json").exists()


def test_a_models_own_file_brings_its_tokenizer(single):
    add_files(single, "tokenizer.json", "earlier/result.txt")
    (single / "model.safetensors").rename(single / "model.fp16.safetensors")
    report = convert(single / "model.fp16.safetensors", single / "fp4", "nvfp4")
    assert files_in(single / "fp4") == {
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "README.md",
    }
    assert "Not copied: earlier\n" in report


def test_any_other_file_brings_nothing(single, out):
    add_files(single, "letter.txt")
    (single / "model.safetensors").rename(single / "flux.safetensors")
    assert "shard" not in warnings_of(single / "flux.safetensors", out)
    assert files_in(out) == {"model.safetensors", "config.json", "README.md"}


@pytest.mark.parametrize("known_by", ["name", "index"])
def test_one_shard_is_said_to_be_part_of_a_model(sharded, out, known_by):
    shard = sharded / "model-00001-of-00002.safetensors"
    (sharded / INDEX).unlink()
    if known_by == "index":
        shard = shard.rename(sharded / "first.safetensors")
        weight_map = {"a.weight": shard.name, "b.weight": "second.safetensors"}
        write_json(sharded / INDEX, {"weight_map": weight_map})
    assert f"warning: {shard.name} is one shard of several" in warnings_of(shard, out)
    assert ragtile.load(out).keys() == {"a.weight"}


def test_weights_only_in_sub_folders_are_pointed_to(tmp_path, out):
    add_files(tmp_path / "in", "llm/model.safetensors", "split/vae/x.safetensors", "docs/a.md")
    assert "only in sub-folders, so name one of llm, split/vae\n" in error_of(tmp_path / "in", out)


def test_weights_in_a_sub_folder_are_said_to_be_unquantized(single, out):
    add_files(single, "vision/model.safetensors")
    assert "warning: the weights in vision were copied, not quantized" in warnings_of(single, out)


def test_a_suffix_in_capitals_is_one_file(single, tmp_path):
    convert(single, tmp_path / "x.safetensors", "nvfp4")
    convert(single, tmp_path / "X.SAFETENSORS", "nvfp4")
    assert (tmp_path / "X.SAFETENSORS").read_bytes() == (tmp_path / "x.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["x.safetensor", "x.sft", "x.gguf"])
def test_a_folder_named_like_a_file_is_said_to_be_a_folder(single, tmp_path, name):
    assert f"{name} is a folder" in warnings_of(single, tmp_path / name)


@pytest.mark.parametrize("new", [{}, {"quantization_config": {"quant_method": "new"}}])
def test_the_sources_markers_are_not_carried_over(single, out, new):
    old = {"quantization_config": {"quant_method": "fp8"}}
    write_json(single / "config.json", old | {"size": 1, "text_config": old | {"size": 2}})
    add_files(single, "hf_quant_config.json")
    source = Checkpoint(single)
    left_out = destination.write(out, source, new, lambda *_: {})
    assert (files_in(out), list(map(str, left_out))) == ({"config.json"}, ["hf_quant_config.json"])
    config = json.loads((out / "config.json").read_text())
    assert config == {"size": 1, "text_config": {"size": 2}} | new
