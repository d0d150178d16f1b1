"""The real engine on whole checkpoints."""

from unittest import mock

import pytest
import ragtile
import torch
from tiny_checkpoints import INT4_FORMATS, PROMPT, WHOLE_FP8
from whole_engine import engine, generate


@pytest.mark.parametrize(
    ("kind", "format", "description"),
    [
        ("qwen3_moe", "fp8_128x128", "block FP8 weights, FP8"),
        ("qwen3_moe", "nvfp4", "NVFP4 weights, BF16"),
        ("qwen3_moe", "mxfp4", "MXFP4 weights, BF16"),
        ("qwen3_moe", "int4_g128", "INT4 weights, BF16"),
        ("qwen3_moe", "mxfp8", "MXFP8 weights, BF16"),
        ("qwen3_moe", "per_block_fp8", "block FP8 weights, FP8"),
        ("qwen3_moe", "vllm_fp8", "per-tensor FP8 weights, FP8"),
        ("qwen3_moe", "per_channel_fp8", "per-channel FP8 weights, FP8"),
        ("qwen3_moe", "per_tensor_fp8", "per-tensor FP8 weights, FP8"),
        ("qwen3_moe", "modelopt_fp8", "per-tensor FP8 weights, FP8"),
        ("qwen3_moe", "modelopt_nvfp4", "NVFP4 weights, BF16"),
        ("glm4_moe", "fp8_128x128", "block FP8 weights, FP8"),
        ("gpt_oss", "mxfp4", "MXFP4 weights, BF16"),
        *((kind, WHOLE_FP8, "block FP8 weights, FP8") for kind in ("qwen3_moe", "glm4_moe")),
        *((kind, "bf16", "BF16 weights, BF16") for kind in ("qwen3_moe", "glm4_moe", "gpt_oss")),
        *(("qwen3_moe", format, "INT4 weights, BF16") for format in INT4_FORMATS),
    ],
)
def test_a_checkpoint_runs_on_ragtile(checkpoints, log, kind, format, description):
    checkpoint = checkpoints(kind, format)
    with engine(checkpoint) as llm, mock.patch("ragtile.moe", wraps=ragtile.moe) as moe:
        checkpoint.assert_matches(*generate(llm))
    assert moe.call_count == 2 * 8
    assert (
        f"ragtile {ragtile.__version__} runs 2 expert layers: "
        f"model.layers.{{0-1}}.mlp.experts ({description} activations)"
    ) in log
    assert not any("leaves" in line for line in log)


@pytest.mark.parametrize(
    ("format", "options"),
    [("awq", {"dtype": "float16"}), ("gptq_v2", {"quantization": "moe_wna16"})],
    ids=["an FP16 model", "moe_wna16"],
)
def test_int4_with_other_options(checkpoints, log, format, options):
    checkpoint = checkpoints("qwen3_moe", format)
    with engine(checkpoint, **options) as llm:
        checkpoint.assert_matches(*generate(llm))
    assert any("runs 2 expert layers" in line for line in log)


@pytest.mark.parametrize(
    ("kind", "format"),
    [("gpt_oss", "mxfp4"), ("qwen3_moe", "modelopt_nvfp4"), ("qwen3_moe", "awq")],
)
def test_fp8_activations_for_4_bits(checkpoints, log, monkeypatch, kind, format):
    monkeypatch.setenv("RAGTILE_FP8_ACTIVATIONS", "1")
    checkpoint = checkpoints(kind, format)
    with engine(checkpoint) as llm, mock.patch("ragtile.moe", wraps=ragtile.moe) as moe:
        checkpoint.assert_matches(*generate(llm))
    assert moe.call_args.kwargs["activation_format"] == "fp8_per_token"
    assert log[0].endswith(" weights, FP8 activations)")


def test_a_reload_reaches_every_layer_that_ragtile_runs(checkpoints):
    def erase(model):
        for parameter in model.parameters():
            parameter.data.zero_()

    checkpoint = checkpoints("glm4_moe", WHOLE_FP8)
    with engine(checkpoint) as llm:
        llm.apply_model(erase)
        llm.collective_rpc("reload_weights")
        checkpoint.assert_matches(*generate(llm))


def test_compiled(checkpoints):
    """Without vLLM's backend, and so without the pass."""
    checkpoint = checkpoints("qwen3_moe", "nvfp4")
    compilation = {"mode": 2, "backend": "eager", "custom_ops": ["none"]}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with engine(checkpoint, compilation_config=compilation) as llm:
        checkpoint.assert_matches(*generate(llm))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs


def test_expert_parallel_workers_match_one_rank(checkpoints):
    checkpoint = checkpoints("glm4_moe", "fp8_128x128")
    with engine(checkpoint) as llm:
        _, alone = generate(llm)
    with engine(checkpoint, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        tokens, split = generate(llm)
    checkpoint.assert_matches(tokens, split)
    gaps = (torch.tensor(alone) - torch.tensor(split))[: len(PROMPT) - 1].abs()
    assert gaps.mean() < 0.03
