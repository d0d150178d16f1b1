"""Starts vLLM on a tiny checkpoint, in this process."""

import contextlib
from unittest import mock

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
