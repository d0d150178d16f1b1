"""The last lines of the converter's report."""

import pytest
from checkpoints import convert, weight, write_model

NO_MODEL = {"name": "tensors"}


def summary(tmp_path, tensors, options, config=NO_MODEL):
    source = write_model(tmp_path / "in", tensors, config=config)
    return convert(source, tmp_path / "out", options).partition("Largest error")[2].splitlines()[1:]


def test_it_ends_with_the_share_and_how_to_load(tmp_path):
    tensors = {"a.weight": weight(12, 32), "lm_head.weight": weight(4, 32)}
    assert summary(tmp_path, tensors, "mxfp4") == [
        "75.0% of the weights are quantized.",
        f"Load its tensors with ragtile.load('{tmp_path}/out').",
    ]


def test_a_large_share_that_was_kept_is_explained(tmp_path):
    tensors = {
        "a.weight": weight(3, 32),
        "b.weight": weight(2, 16),
        "lm_head.weight": weight(4, 32),
    }
    assert summary(tmp_path, tensors, "mxfp4")[0] == (
        "warning: 62.5% of the weights were kept unquantized "
        "(output head: 50.0%; compressed-tensors needs K to be a multiple of 32: 12.5%)"
    )


def test_a_model_that_transformers_does_not_know_is_said_to_be_converted_by_name(tmp_path):
    _, by_name, refusal, loading = summary(
        tmp_path, {"a.weight": weight(4, 32)}, "mxfp4", {"model_type": "x"}
    )
    assert by_name.startswith("Layers were chosen by their names alone")
    assert "'x'" in by_name
    assert refusal.startswith("transformers' own loader will refuse the result")
    assert loading.endswith(f"transformers.from_pretrained('{tmp_path}/out').")


@pytest.mark.parametrize(("format", "rows"), [("fp8_1x128", 128), ("fp8_128x128", 64)])
def test_it_says_what_servers_will_refuse(tmp_path, format, rows):
    lines = summary(tmp_path, {"q_proj.weight": weight(rows, 128)}, format, {"model_type": "x"})
    assert lines[0].startswith("warning: vLLM and SGLang will refuse")


@pytest.mark.parametrize(
    ("layer", "options", "warns"),
    [
        ("mlp.experts.0.up_proj", "int4_g32 --asymmetric", True),
        ("mlp.experts.0.up_proj", "int4_g32", False),
        ("mlp.up_proj", "int4_g32 --asymmetric", False),
    ],
)
def test_it_says_who_refuses_experts_with_zero_points(tmp_path, layer, options, warns):
    lines = summary(tmp_path, {f"{layer}.weight": weight(8, 32)}, options, {"model_type": "x"})
    assert ("SGLang will refuse experts with zero points" in lines[0]) == warns


@pytest.mark.parametrize(
    "layer",
    [
        *("model.layers.61.eh_proj", "mtp.fc", "mtp.fc_hidden", "mtp.0.e_proj", "mtp.0.h_proj"),
        *("model.mtp_layers.0.input_proj", "model.mtp_linear_proj.0"),
    ],
)
def test_a_draft_layer_is_quantized_except_for_its_entry_projection(tmp_path, layer):
    tensors = {f"{layer}.weight": weight(1, 128), "mtp.0.self_attn.q_proj.weight": weight(3, 128)}
    assert summary(tmp_path, tensors, "fp8_128x128")[0].startswith("75.0%")
