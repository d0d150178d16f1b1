"""A varied sample of the sweep, with the models that a converter gets wrong most easily."""

import pytest
import ragtile
import torch
import transformers
from checkpoints import convert, quantized_names
from ragtile.integrations.transformers import from_pretrained
from sweep import FORMATS, assert_runs_as, check, decoded_model
from tiny_models import CLASSES, logits, tiny_model, typical_error

# One of each kind: dense, every way of storing experts, vision, audio and encoders.
KINDS = (
    *("llama", "qwen3_moe", "mixtral", "deepseek_v3", "granitemoe", "gpt_oss", "llama4_text"),
    *("nemotron_h", "qwen3_vl_moe", "gemma3", "whisper", "t5", "bert"),
)
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA_EXPERTS |= {"moe_intermediate_size": 128}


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
        ("gpt_oss", {}, "mxfp4 --exclude layers.0"),
        ("deepseek_v32", {"kv_lora_rank": 96, "v_head_dim": 32}, "fp8_128x128"),
        ("llama", {"intermediate_size": 192}, "fp8_128x128"),
        ("llama", {}, "fp8_1x128"),
        ("llama", {}, "fp8_128x128 --include embed_tokens --include lm_head"),
        ("llama", {}, "mxfp8 --include embed_tokens --include lm_head"),
        ("qwen3_moe", {}, "fp8_128x128"),
        ("qwen3_moe", {"moe_intermediate_size": 192}, "fp8_128x128"),
        ("qwen3_moe", {}, "fp8_128x128 --exclude layers.0"),
        ("qwen3_moe", {}, "nvfp4 --exclude experts"),
        ("granitemoe", {}, "mxfp4 --exclude block_sparse_moe"),
        ("longt5", {}, "fp8_128x128"),
        ("falcon", {}, "mxfp8"),
    ],
)
def test_stock_transformers_reads_the_result(tmp_path, kind, changes, options):
    assert check(*saved(kind, tmp_path, **changes), options).partition(":")[0] == "right"


@pytest.mark.skipif(transformers.__version__.startswith("5.17"), reason="it raises by itself")
@pytest.mark.parametrize(("kind", "format"), [("t5", "mxfp4"), ("gemma3", "nvfp4")])
def test_stock_transformers_reads_layers_that_are_initialized_by_name(tmp_path, kind, format):
    assert check(*saved(kind, tmp_path), format) == "right"


@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp4"])
def test_stock_transformers_reads_experts_whose_source_has_stacks(tmp_path, format):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path / "in", save_original_format=False)
    assert check(type(model), tmp_path / "in", tmp_path / "out", format) == "right"


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("qwen3_moe", {}, "nvfp4"),
        ("qwen3_moe", {}, "mxfp8"),
        ("qwen3_moe", {"hidden_size": 256}, "fp8_1x128"),
        ("qwen3_moe", {}, "mxfp4 --exclude layers.0"),
        *(("granitemoe", {}, format) for format in ("fp8_128x128", "fp8_1x128", "nvfp4")),
        ("qwen3_vl_moe", {}, "nvfp4"),
        ("llama", {"intermediate_size": 320}, "fp8_128x128"),
        ("nomic_bert", {}, "mxfp8"),
        ("hrm_text", {}, "fp8_128x128"),
        ("gemma4_text", GEMMA_EXPERTS, "mxfp4"),
        ("inkling2_text", {}, "nvfp4 --exclude experts"),
    ],
)
def test_stock_transformers_refuses_what_it_would_misread(tmp_path, kind, changes, options):
    assert check(*saved(kind, tmp_path, **changes), options).startswith("refused")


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
