"""`ragtile evaluate`, against the same figures from transformers and PyTorch."""

import json
import math
import re
import shutil

import pytest
import torch
from calibration import model_with_tokenizer, random_text, windows_of
from checkpoints import convert, write_model
from ragtile._cli import app
from ragtile.integrations.transformers import from_pretrained
from torch.nn.functional import cross_entropy, kl_div
from typer.testing import CliRunner

TEXT = random_text(1100)


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text(TEXT)
    monkeypatch.chdir(tmp_path)
    return lambda words: CliRunner().invoke(
        app, ["evaluate", "--text", "text.txt", *words.split()], catch_exceptions=False
    )


def figures(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@torch.no_grad()
def predictions(model):
    windows = (window.to(model.device) for window in windows_of(TEXT))
    return torch.cat([model(window).logits[0, :-1].cpu() for window in windows]).log_softmax(-1)


@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss"])
def test_the_figures(evaluate, tmp_path, monkeypatch, device, kind):
    monkeypatch.setattr("ragtile._cli.common.runs_on_gpu", lambda: device.type == "cuda")
    theirs = predictions(model_with_tokenizer(tmp_path / "in", kind))
    convert("in", "out", "mxfp4")
    ours = predictions(from_pretrained("out", device_map=device))
    tokens = torch.cat([window[0, 1:] for window in windows_of(TEXT)])

    found = figures(evaluate("out --reference in --json"))

    perplexities = [math.exp(cross_entropy(each, tokens)) for each in (ours, theirs)]
    divergences = kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)
    assert found.pop("tokens") == 1100
    assert {name: own["value"] for name, own in found.items()} == {
        "perplexity": pytest.approx(perplexities[0], rel=1e-4),
        "reference_perplexity": pytest.approx(perplexities[1], rel=1e-4),
        "perplexity_ratio": pytest.approx(perplexities[0] / perplexities[1], rel=1e-4),
        "kl_divergence": pytest.approx(divergences.mean().item(), rel=0.02),
        "top_token_agreement": pytest.approx(
            (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(), abs=0.005
        ),
    }
    runs = torch.stack([run.mean() for run in divergences.tensor_split(1100 // 64)])
    assert found["kl_divergence"]["error"] == pytest.approx(runs.std().item() / 17**0.5, rel=0.1)


def test_a_model_alone_and_against_itself(evaluate, tmp_path):
    model_with_tokenizer(tmp_path / "in", "llama")
    assert figures(evaluate("in --json --tokens 600")).keys() == {"tokens", "perplexity"}
    table = evaluate("in --reference in --tokens 600").stdout
    assert "Scored 598 tokens" in table
    assert re.search(r"KL divergence, in nats +0.0000 ± 0.0000\nSame top token +100.0% ±", table)


@pytest.mark.parametrize(("kind", "tokens"), [("t5", 256), ("mobilebert", 73), ("llava", 511)])
def test_other_kinds_of_model(evaluate, tmp_path, kind, tokens):
    model_with_tokenizer(tmp_path / "in", kind, decoder_start_token_id=0)
    divergences = []
    for format in ("mxfp8", "mxfp4"):
        convert("in", format, format)
        found = figures(evaluate(f"{format} --reference in --json --tokens 512"))
        assert found["tokens"] == tokens
        divergences.append(found["kl_divergence"]["value"])
    assert 0 < 3 * divergences[0] < divergences[1]


def test_the_activations_format(evaluate, tmp_path):
    model_with_tokenizer(tmp_path / "in", "llama")
    convert("in", "out", "mxfp4")
    found = figures(evaluate("out --reference out --json --activation-format fp8_1x128"))
    assert found["kl_divergence"]["value"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing", "missing is neither a local file or folder nor"),
        ("in --text missing/text.txt", "--text missing/text.txt cannot be read: No such file"),
        ("in --reference wider", "so they cannot be compared"),
        ("in --activation-format fp8_1x128", "but in has no quantized weights"),
        ("bare", "bare: it has no tokenizer's files"),
        ("tensors", "tensors has no config.json with a model_type"),
    ],
)
def test_bad_input_is_named(evaluate, tmp_path, words, message):
    model_with_tokenizer(tmp_path / "in", "llama")
    model_with_tokenizer(tmp_path / "wider", "llama", vocab_size=128)
    shutil.copytree(tmp_path / "in", tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    write_model(tmp_path / "tensors", {"a.weight": torch.ones(4, 32)}, config={"size": 1})
    result = evaluate(words)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
