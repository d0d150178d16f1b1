"""The real engine on whole checkpoints."""

import contextlib
from unittest import mock

import pytest
import ragtile
import torch
import vllm
from tiny_checkpoints import PROMPT
from vllm.distributed import cleanup_dist_env_and_memory


@contextlib.contextmanager
def engine(checkpoint, **options):
    defaults = {
        "skip_tokenizer_init": True,
        "compilation_config": {"mode": 0, "custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
        "enable_prefix_caching": False,
        "max_model_len": 128,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 1 << 24,
        "gpu_memory_utilization": 0.1,
    }
    with mock.patch("gc.collect"):  # vLLM's collections take longer than a tiny model's run
        llm = vllm.LLM(str(checkpoint.folder), **defaults | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


def generate(llm):
    """The prompt with eight more tokens, and the log-probability of each but the first."""
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    tokens = PROMPT + list(result.outputs[0].token_ids)
    steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return tokens, [step[token].logprob for token, step in zip(tokens[1:], steps, strict=True)]


@pytest.mark.parametrize(
    ("kind", "format", "description"),
    [
        ("qwen3_moe", "fp8_128x128", "block FP8 weights, FP8"),
        ("qwen3_moe", "nvfp4", "NVFP4 weights, BF16"),
        ("qwen3_moe", "mxfp4", "MXFP4 weights, BF16"),
        ("qwen3_moe", "mxfp8", "MXFP8 weights, BF16"),
        ("qwen3_moe", "per_block_fp8", "block FP8 weights, FP8"),
        ("qwen3_moe", "vllm_fp8", "per-tensor FP8 weights, FP8"),
        ("qwen3_moe", "per_channel_fp8", "per-channel FP8 weights, FP8"),
        ("qwen3_moe", "per_tensor_fp8", "per-tensor FP8 weights, FP8"),
        ("qwen3_moe", "modelopt_fp8", "per-tensor FP8 weights, FP8"),
        ("qwen3_moe", "modelopt_nvfp4", "NVFP4 weights, BF16"),
        ("glm4_moe", "fp8_128x128", "block FP8 weights, FP8"),
        ("gpt_oss", "mxfp4", "MXFP4 weights, BF16"),
    ],
)
def test_a_checkpoint_runs_on_ragtile(checkpoints, log, kind, format, description):
    checkpoint = checkpoints(kind, format)
    with engine(checkpoint) as llm, mock.patch("ragtile.moe", wraps=ragtile.moe) as moe:
        checkpoint.assert_matches(*generate(llm))
    assert moe.call_count == 2 * 8
    assert log == [
        f"ragtile {ragtile.__version__} runs 2 expert layers: "
        f"model.layers.{{0-1}}.mlp.experts ({description} activations)"
    ]


def test_fp8_activations_for_mxfp4(checkpoints, log, monkeypatch):
    monkeypatch.setenv("RAGTILE_FP8_ACTIVATIONS", "1")
    checkpoint = checkpoints("gpt_oss", "mxfp4")
    with engine(checkpoint) as llm, mock.patch("ragtile.moe", wraps=ragtile.moe) as moe:
        checkpoint.assert_matches(*generate(llm))
    assert moe.call_args.kwargs["activation_format"] == "fp8_1x128"
    assert log[0].endswith("(MXFP4 weights, FP8 activations)")


def test_compiled(checkpoints):
    """On a GPU, vLLM hides the layer in an operator. Here it traces through the plug-in."""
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
