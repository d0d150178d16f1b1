"""`ragtile quantize` with `--method search` and `--calibration`."""

import re
import weakref

import pytest
import ragtile
import torch
from calibration import inputs_by_row, model_with_tokenizer, random_text
from checkpoints import (
    contents,
    convert,
    limit_pieces,
    quantized_names,
    run,
    stored,
    values,
    weight,
    write_model,
)
from ragtile._checkpoints.source import Source
from ragtile.integrations.transformers import from_pretrained
from ragtile.integrations.transformers._architecture import ModelArchitecture
from ragtile.integrations.transformers._observers import observe
from reference import raw
from safetensors.torch import save_file
from tiny_models import CLASSES, logits, tiny_model, typical_error

LEAST_TOKENS = 64


@pytest.fixture
def _on_device(monkeypatch, device):
    monkeypatch.setattr("ragtile._cli.common.runs_on_gpu", lambda: device.type == "cuda")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(random_text(700))
    return tmp_path / "text.txt"


@pytest.fixture
def source(tmp_path):
    model_with_tokenizer(tmp_path / "in", "qwen3_moe")
    return tmp_path / "in"


def quantized_matrices(source, converted):
    """Each with its name and its original values, as `[N, K]`."""
    ours, originals = ragtile.load(converted), stored(source)
    for name in sorted(quantized_names(ours)):
        q = ours[name]
        if name in originals:
            original = originals[name]
        else:  # Llama 4's stacks become three layers for each expert.
            experts, expert, layer, _ = name.rsplit(".", 3)
            stack = "down_proj" if layer == "down_proj" else "gate_up_proj"
            original = originals[f"{experts}.{stack}"][int(expert)].T
            original = original if layer == stack else original.chunk(2)[layer == "up_proj"]
        ways = [each for each in (original, original.mT) if each.shape == q.shape]
        original = min(ways, key=lambda each: (each - values(q)).norm())
        if original.dim() == 2:
            yield name, q, original
        else:
            yield from ((name, q[index], matrix) for index, matrix in enumerate(original))


def share_of_same_scales(q, original, importance):
    options = {"method": "search", "importance": importance, "global_scale": q.global_scale}
    expected = ragtile.quantize(original, q.format, **options)
    return (q.scales.view(torch.uint8) == expected.scales.view(torch.uint8)).double().mean()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4_g64"])
@pytest.mark.usefixtures("_on_device")
def test_the_search_is_that_of_quantize(tmp_path, monkeypatch, format):
    limit_pieces(monkeypatch, 1)
    tensors = {"a.weight": weight(300, 64), "experts.down_proj": weight(3, 8, 64)}
    source = write_model(tmp_path / "in", tensors)
    report = convert(source, tmp_path / "out", f"{format} --method search --set a={format}")
    assert f"to {format} with the search" in report
    for name, q in ragtile.load(tmp_path / "out").items():
        expected = ragtile.quantize(tensors[name], format, method="search")
        assert (raw(q.data), raw(q.scales)) == (raw(expected.data), raw(expected.scales))
        torch.testing.assert_close(values(q), values(expected), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *((kind, "nvfp4") for kind in ("llama", "qwen3_moe", "granitemoe", "llama4_text")),
        *((kind, "mxfp4") for kind in ("mixtral", "gpt_oss")),
        ("qwen3_moe", "int4_g32"),
    ],
)
@pytest.mark.usefixtures("_on_device")
def test_each_matrix_is_weighted_by_its_own_inputs(tmp_path, monkeypatch, text, kind, format):
    limit_pieces(monkeypatch, 1)
    source, out = tmp_path / "in", tmp_path / "out"
    inputs = inputs_by_row(model_with_tokenizer(source, kind), text.read_text())
    report = convert(source, out, f"{format} --set *={format} --calibration {text}")
    assert "Calibrated on 702 tokens." in report

    unweighted = []
    for name, q, original in quantized_matrices(source, out):
        rows = inputs.get(tuple(original[0].tolist()), ())
        importance = rows.square().mean(0) if len(rows) >= LEAST_TOKENS else None
        assert share_of_same_scales(q, original, importance) > 0.995, name
        unweighted.append(share_of_same_scales(q, original, None))
    assert torch.stack(unweighted).mean() < 0.99


def test_experts_that_saw_few_tokens_get_the_plain_search(tmp_path, text):
    source, out = tmp_path / "in", tmp_path / "out"
    model = model_with_tokenizer(source, "qwen3_moe", num_local_experts=16)
    inputs = inputs_by_row(model, text.read_text())
    options = "nvfp4 --set *=nvfp4 --include embed_tokens"
    report = convert(source, out, f"{options} --calibration {text}")
    convert(source, tmp_path / "plain", f"{options} --method search")
    plain, rare = ragtile.load(tmp_path / "plain"), set()
    for name, q, original in quantized_matrices(source, out):
        is_rare = len(inputs.get(tuple(original[0].tolist()), ())) < LEAST_TOKENS
        assert (raw(q.scales) == raw(plain[name].scales)) == is_rare, name
        if is_rare and "experts" in name:
            rare.add(name.rsplit(".", 2)[0])
    assert 0 < len(rare) < 32
    assert f"{len(rare)} of 32 experts and 1 of 9 layers saw fewer than 64 tokens" in report


@pytest.mark.parametrize("kind", ["llava", "t5", "nemotron_h", "deepseek_v3", "bert", "rwkv"])
def test_other_kinds_of_model(tmp_path, text, kind):
    model_with_tokenizer(tmp_path / "in", kind)
    report = convert(tmp_path / "in", tmp_path / "out", f"nvfp4 --set *=nvfp4 --calibration {text}")
    unseen, total = map(int, re.search(r"(\d+) of (\d+) layers saw", report).groups())
    assert unseen < total
    assert (unseen > 0) == (kind == "llava")  # Text does not reach a vision tower.


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "nemotron_h", "ergo"])
def test_observing_experts_does_not_change_the_model(kind):
    if kind not in CLASSES:
        pytest.skip(f"this transformers has no {kind}")
    model = tiny_model(kind)
    expected, architecture = logits(model), ModelArchitecture(model, {})
    inputs = observe(model, architecture, filter(architecture.is_stack, model.state_dict()))
    assert typical_error(logits(model), expected) < 1e-5
    assert {seen.tokens.sum().item() for seen in inputs.values()} == {2 * 32}


def test_a_source_in_fp8(source, tmp_path, text):
    convert(source, tmp_path / "fp8", "fp8_128x128")
    report = convert(tmp_path / "fp8", tmp_path / "out", f"nvfp4 --calibration {text}")
    assert "0 of 8 experts saw" in report


def test_only_one_layer_is_held_at_a_time(tmp_path, monkeypatch, text):
    model_with_tokenizer(tmp_path / "in", "granitemoe", num_hidden_layers=4)
    read, alive, most = Source.read, weakref.WeakValueDictionary(), set()

    def watched(source, name):
        tensor = read(source, name)
        if layer := re.search(r"layers\.(\d+)", name):
            alive[layer[1], name] = tensor.untyped_storage()
            most.add(len({number for number, _ in alive}))
        return tensor

    monkeypatch.setattr(Source, "read", watched)
    convert(tmp_path / "in", tmp_path / "out", f"nvfp4 --calibration {text}")
    assert most == {1}


def test_a_file_from_windows_gives_the_same_result(source, tmp_path, text):
    lines = re.findall(".{1,30}", text.read_text())
    text.write_bytes("\n".join(lines).encode())
    convert(source, tmp_path / "clean", f"nvfp4 --calibration {text}")
    text.write_bytes("\r\n".join([*lines, ""]).encode("utf-8-sig"))
    convert(source, tmp_path / "windows", f"nvfp4 --method search --calibration {text}")
    assert contents(tmp_path / "windows") == contents(tmp_path / "clean")


@pytest.fixture
def refused(tmp_path, source, text):
    def check(message, options="nvfp4 --calibration {}"):
        before = contents(tmp_path)
        result = run(source, tmp_path / "out", options.format(text))
        assert (result.exit_code, result.stdout) == (1, "")
        assert result.stderr.splitlines()[-1].startswith("error: ")
        assert message in result.stderr.splitlines()[-1]
        assert contents(tmp_path) == before

    return check


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read: No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("caf\xe9 noir".encode("cp1252"), "is not UTF-8 text"),
        (b"short", "has 6 tokens; it must have at least 64"),
    ],
)
def test_a_bad_file_is_named(refused, text, content, problem):
    text.unlink()
    if content is not None:
        text.write_bytes(content)
    refused(f"--calibration {text} {problem}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("nvfp4 --method gptq", "--method is 'gptq'; it must be one of nearest, search"),
        ("mxfp8 --method search", "--method is 'search', but mxfp8 has no search"),
        ("fp8 --target comfyui --method search", "but fp8 has no search"),
        ("mxfp8 --calibration {}", "search, so --format must be one of mxfp4, nvfp4, int4_g32"),
        ("nvfp4 --method nearest --calibration {}", "but --method is nearest"),
        ("nvfp4 --target comfyui --calibration {}", "in transformers, but --target is comfyui"),
    ],
)
def test_options_that_do_not_fit(refused, options, message):
    refused(message, options)


def test_a_model_that_cannot_read_text(refused, source):
    for file in source.glob("tokenizer*"):
        file.unlink()
    refused(f"could not use the tokenizer in {source}")
    (source / "config.json").unlink()
    refused("has no config.json with a model_type")


def test_a_model_that_is_damaged(refused, source):
    tensors, name = stored(source), "model.layers.0.input_layernorm.weight"
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    save_file(tensors | {name: tensors[name] * 1e30}, source / "model.safetensors")
    refused("inputs that are not finite", "nvfp4 --set *=nvfp4 --calibration {}")
    del tensors[name]
    save_file(tensors, source / "model.safetensors")
    refused(f"the checkpoint has nothing for {name}")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_searching_while_loading_is_converting(source, tmp_path, format):
    convert(source, tmp_path / "out", f"{format} --method search")
    searched = logits(from_pretrained(source, format=format, method="search"))
    assert torch.equal(searched, logits(from_pretrained(tmp_path / "out")))
    assert not torch.equal(searched, logits(from_pretrained(source, format=format)))
