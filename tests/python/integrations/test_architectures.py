"""A varied sample of the sweep, with the models that a converter gets wrong most easily."""

import pytest
import ragtile
import torch
from checkpoints import convert, quantized_names
from ragtile.integrations.transformers import from_pretrained
from sweep import FORMATS, assert_runs_as, check, decoded_model
from tiny_models import CLASSES, logits, tiny_model, typical_error

# One of each kind: dense, every way of storing experts, vision, audio and encoders.
KINDS = (
    *("llama", "qwen3_moe", "mixtral", "deepseek_v3", "granitemoe", "gpt_oss", "llama4_text"),
    *("nemotron_h", "qwen3_vl_moe", "gemma3", "whisper", "t5", "bert"),
)


def saved(kind, folder, **changes):
    if kind not in CLASSES:
        pytest.skip(f"this version of transformers lacks {kind}")
    model = tiny_model(kind, **changes)
    model.save_pretrained(folder / "in")
    return type(model), folder / "in", folder / "out"


def count_quantized(model):
    return sum(name.endswith("_data") for name, _ in model.named_parameters())


@pytest.mark.filterwarnings("error:.*are decoded as they load")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_gives_the_logits_of_its_decoded_weights(tmp_path, device, kind, format):
    model_class, source, out = saved(kind, tmp_path)
    convert(source, out, format)
    model = from_pretrained(out, device_map=device)
    assert count_quantized(model) >= 4
    assert not [name for name, p in model.named_parameters() if p.dim() == 3 and is_stack(name)]
    assert_runs_as(model, decoded_model(model_class, source, out), format)


def is_stack(name):
    return name.endswith(("up_proj", "down_proj"))


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("gemma3", {"vision_config": {"intermediate_size": 144}}, "mxfp8"),
        ("llava", {}, "nvfp4 --exclude vision_tower"),
        ("qwen2_5_vl", {}, "nvfp4"),
        *((kind, {}, "mxfp4") for kind in ("whisper", "bert", "biogpt", "llama4_text", "gpt_oss")),
        ("deepseek_v32", {"kv_lora_rank": 96, "v_head_dim": 32}, "fp8_128x128"),
        ("qwen3_moe", {}, "fp8_128x128"),
        ("falcon", {}, "mxfp8"),
    ],
)
def test_stock_transformers_reads_the_result(tmp_path, monkeypatch, kind, changes, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Its GPU kernels are downloads.
    assert check(*saved(kind, tmp_path, **changes), options) == "right"


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("qwen3_moe", {}, "nvfp4"),
        ("qwen3_moe", {}, "mxfp8"),
        ("qwen3_moe", {}, "mxfp4 --exclude experts"),
        ("granitemoe", {}, "fp8_128x128"),
        ("granitemoe", {}, "mxfp4"),
        ("qwen3_vl_moe", {}, "nvfp4"),
        ("llama", {"intermediate_size": 192}, "fp8_128x128"),
        ("nemotron_h", {}, "nvfp4"),
        ("t5", {}, "mxfp4"),
        ("olmo_hybrid", {}, "mxfp4"),
    ],
)
def test_what_stock_transformers_misreads_is_warned_of(tmp_path, kind, changes, options):
    assert check(*saved(kind, tmp_path, **changes), options).partition(":")[0].endswith("warned")


@pytest.mark.parametrize(
    ("kind", "layer"), [("falcon", "query_key_value"), ("deepseek_v32", "indexer.weights_proj")]
)
def test_layers_that_readers_build_unquantized_are_kept_in_fp8(tmp_path, kind, layer):
    _, source, out = saved(kind, tmp_path)
    options = "fp8_128x128" + " --include dense_4h_to_h" * (kind == "falcon")
    convert(source, out, options)
    weights = ragtile.load(out)
    names = {name for name in weights if name.endswith(f"{layer}.weight")}
    assert names
    assert not names & quantized_names(weights)


@pytest.mark.parametrize("size", [96, 192, 352])
def test_fp8_experts_whose_gate_ends_inside_a_block(tmp_path, device, size):
    model = tiny_model("qwen3_moe", moe_intermediate_size=size)
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj[:, size:] *= 3
    model.save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", "fp8_128x128")

    ours = from_pretrained(tmp_path / "out", device_map=device).model.layers[0].mlp.experts
    theirs = decoded_model(type(model), tmp_path / "in", tmp_path / "out").model.layers[0].mlp
    hidden, (weights, ids) = torch.randn(40, 128), torch.rand(40, 4).topk(2)
    expected = theirs.experts(hidden, ids, weights).detach()
    actual = ours(*(each.to(device) for each in (hidden, ids, weights))).cpu()
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.08


def test_a_model_that_changes_a_quantized_weight_in_place_is_stopped(tmp_path):
    _, source, _ = saved("rwkv", tmp_path, rescale_every=1)
    model = from_pretrained(source, format="mxfp8")
    assert typical_error(logits(model), logits(type(model).from_pretrained(source))) < 0.1
    with pytest.raises(TypeError, match="in place, with div_"):
        logits(from_pretrained(source, format="mxfp8", include="feed_forward.value"))
