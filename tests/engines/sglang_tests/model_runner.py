"""SGLang's real model runner, driven as its own benchmark drives it, with no scheduler."""

import logging
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import ragtile
from sglang.benchmark import model_batch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.plugins import load_plugins
from tiny_checkpoints import PROMPT

STEPS = 24


def generate(runner):
    """The prompt with more tokens, their log-probabilities, and the calls of `ragtile.moe`."""
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(1, 0, [PROMPT], STEPS)
    tokens, logprobs = list(PROMPT), []
    with mock.patch("ragtile.moe", wraps=ragtile.moe) as moe:
        token, logits, batch = runner.extend(requests)
        for step in range(STEPS):
            # Not the likeliest tokens, which soon repeat and so reach few experts.
            token.fill_(PROMPT[step])
            tokens.append(PROMPT[step])
            logprobs.append(logits[0].float().log_softmax(0)[PROMPT[step]].item())
            token, logits = runner.decode(token, batch)
    return tokens, logprobs, moe.call_count


def _without_sinks(forward):
    return lambda *args, sinks=None, **kwargs: forward(*args, **kwargs)


def _rank(rank, store, folder, task, options):
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{store}/store"
    cores = ",".join(map(str, os.sched_getaffinity(0)))  # by default a rank needs a NUMA node
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([cores] * options.get("tp_size", 1))
    messages, logger = [], logging.getLogger("sglang.ragtile")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: messages.append(record.getMessage()))
    load_plugins()
    for name in ("forward_extend", "forward_decode"):
        setattr(TorchNativeAttnBackend, name, _without_sinks(getattr(TorchNativeAttnBackend, name)))
    arguments = model_batch.ServerArgs(
        model_path=str(folder),
        device="cpu",
        host="127.0.0.1",
        attention_backend="intel_amx",  # gpt-oss allows it, and it falls back to plain PyTorch
        skip_tokenizer_init=True,
        max_total_tokens=512,
        context_length=128,
        max_running_requests=2,
        disable_cuda_graph=True,
        disable_custom_all_reduce=True,
        **options,
    )
    arguments.resolve_once()
    ranks = model_batch.SpawnRanks(world_rank=rank, gpu_id=rank)
    model_batch.publish(arguments, role="scheduler", ranks=ranks)
    model_batch._init_process_global_configs()
    no_port = SimpleNamespace(nccl_port=0)  # the ranks meet in a file
    # SGLang would find the NCCL of PyTorch's CUDA wheel. Without it, the ranks use gloo.
    nccl = "sglang.srt.distributed.device_communicators.pynccl.NCCLLibrary"
    with mock.patch.object(model_batch, "get_tokenizer"), mock.patch(nccl, side_effect=OSError):
        runner, _ = model_batch.load_model(arguments, no_port, rank, rank)
    return task(runner), messages


def run(checkpoint, task=generate, **options):
    """The first rank's result and messages. SGLang's settings are global, so each rank forks."""
    count, context = options.get("tp_size", 1), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as store, ProcessPoolExecutor(count, context) as pool:
        ranks = [
            pool.submit(_rank, rank, store, checkpoint.folder, task, options)
            for rank in range(count)
        ]
        results = [rank.result() for rank in ranks]
    return results[0]
