"""What only a GPU runs: CUDA graphs and batch-invariant mode."""

import itertools

import pytest
import torch
import vllm
from ragtile.integrations.vllm import register
from tiny_checkpoints import INT4_FORMATS, PROMPT, WHOLE_FP8
from vllm.v1.executor import uniproc_executor
from whole_engine import engine, generate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

_OPTIONS = {
    "attention_backend": "TRITON_ATTN",
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 16],
    },
    "kernel_config": {},
    "max_num_seqs": 64,
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.02,
}


_INDUCTOR = _OPTIONS | {"compilation_config": {"cudagraph_capture_sizes": [1, 16]}}


@pytest.fixture(autouse=True)
def _one_process(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
    # vLLM 0.26 would open a port, even for one rank.
    stores = (f"file://{tmp_path}/store-{number}" for number in itertools.count())
    monkeypatch.setattr(
        uniproc_executor, "get_distributed_init_method", lambda *_: next(stores), False
    )


@pytest.mark.parametrize(
    ("kind", "format"), [("qwen3_moe", WHOLE_FP8), ("gpt_oss", "mxfp4"), ("glm4_moe", WHOLE_FP8)]
)
def test_a_compiled_model_matches_with_its_norms_fused(checkpoints, log, kind, format):
    checkpoint = checkpoints(kind, format)
    with engine(checkpoint, **_INDUCTOR) as llm:
        checkpoint.assert_matches(*generate(llm))
    assert "ragtile's pass fused 2 norms" in "\n".join(log)


@pytest.mark.parametrize(
    ("kind", "format", "pool"),
    [("qwen3_moe", WHOLE_FP8, "1000KiB"), ("gpt_oss", "mxfp4", "400KiB")],
)
def test_an_expert_cache_gives_the_bits_of_resident_experts(
    checkpoints, log, monkeypatch, kind, format, pool
):
    checkpoint = checkpoints(kind, format)
    with engine(checkpoint, **_OPTIONS) as llm:
        expected = generate(llm)
    monkeypatch.setenv("RAGTILE_EXPERT_CACHE", pool)
    register()  # vLLM calls it only once in a process
    with engine(checkpoint, **_OPTIONS) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        assert generate(llm) == expected
        assert llm.collective_rpc("expert_cache_stats")[0]["misses"] > 0
        llm.collective_rpc("reload_weights")
        assert generate(llm) == expected
    assert f"expert cache of {pool} holds" in "\n".join(log)


@pytest.mark.parametrize(
    ("kind", "format"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "nvfp4"), ("qwen3_moe", "w4a16")]
)
def test_a_captured_model_with_fp8_activations(checkpoints, log, monkeypatch, kind, format):
    monkeypatch.setenv("RAGTILE_FP8_ACTIVATIONS", "1")
    checkpoint = checkpoints(kind, format)
    with engine(checkpoint, **_OPTIONS) as llm:
        checkpoint.assert_matches(*generate(llm), tolerance=0.07)
    assert " weights, FP8 activations)" in "\n".join(log)


def test_an_fp16_model_with_int4_experts(checkpoints, log):
    checkpoint = checkpoints("qwen3_moe", "awq")
    with engine(checkpoint, dtype="float16", **_OPTIONS) as llm:
        checkpoint.assert_matches(*generate(llm))
    assert "runs 2 expert layers" in "\n".join(log)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("qwen3_moe", "fp8_128x128"),
        ("qwen3_moe", "nvfp4"),
        ("qwen3_moe", "mxfp4"),
        ("qwen3_moe", "per_channel_fp8"),
        ("qwen3_moe", "modelopt_fp8"),
        ("qwen3_moe", "modelopt_nvfp4"),
        ("glm4_moe", "fp8_128x128"),
        ("glm4_moe", WHOLE_FP8),
        ("gpt_oss", "mxfp4"),
        *((kind, "bf16") for kind in ("qwen3_moe", "glm4_moe", "gpt_oss")),
        *(("qwen3_moe", format) for format in INT4_FORMATS),
    ],
)
def test_a_captured_model_matches(checkpoints, log, kind, format):
    checkpoint = checkpoints(kind, format)
    with engine(checkpoint, **_OPTIONS) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        checkpoint.assert_matches(*generate(llm))
    assert "runs 2 expert layers" in "\n".join(log)


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("qwen3_moe", "fp8_128x128", _OPTIONS),
        ("qwen3_moe", "bf16", _OPTIONS),
        ("qwen3_moe", "w4a16", _OPTIONS),
        ("gpt_oss", "mxfp4", _OPTIONS),
        ("glm4_moe", WHOLE_FP8, _INDUCTOR),
    ],
)
def test_the_engine_is_batch_invariant(checkpoints, log, monkeypatch, kind, format, options):
    if format in ("mxfp4", "w4a16") and vllm.__version__.startswith("0.26"):
        pytest.skip("this vLLM refuses 4 bits in that mode before it asks ragtile")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # vLLM's attention read the variable when an earlier test imported it.
    monkeypatch.setattr("vllm.v1.attention.ops.triton_unified_attention.is_batch_invariant", True)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)

    def first_of(llm, batch):
        others = torch.randint(3, 128, (batch - 1, 40)).tolist()
        prompts = [{"prompt_token_ids": ids} for ids in (PROMPT, *others)]
        steps = llm.generate(prompts, sampling, use_tqdm=False)[0].outputs[0].logprobs
        return [{token: entry.logprob for token, entry in step.items()} for step in steps]

    with engine(checkpoints(kind, format), **options) as llm:
        alone = first_of(llm, 1)
        for batch in (3, 16, 64):
            assert first_of(llm, batch) == alone
    assert "runs 2 expert layers" in "\n".join(log)
