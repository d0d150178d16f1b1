"""A whole vLLM engine, with or without the plug-in, in a process of its own."""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from ragtile._bench.peers.vllm_runtime import OFFLINE
from ragtile._bench.problems.serving import DECODE_BATCHES, PREFILL_LENGTH, Model

_Result = TypeVar("_Result")

_OPTIONS = {
    "dtype": "bfloat16",
    "load_format": "ragtile_random",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,  # the rounds repeat their prompts
    "max_model_len": PREFILL_LENGTH + 64,
}
_GPU_OPTIONS = {
    "attention_backend": "TRITON_ATTN",
    "max_num_seqs": max(DECODE_BATCHES),
    "max_num_batched_tokens": 8192,
    "compilation_config": {"cudagraph_capture_sizes": list(DECODE_BATCHES)},
    # Two engines share the GPU.
    "kv_cache_memory_bytes": 2 << 30,
    "gpu_memory_utilization": 0.4,
}
_CPU_OPTIONS = {
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.1,
}

_llm: Any = None  # in an engine's process


@dataclass(frozen=True)
class StartUp:
    seconds: float
    # PyTorch's, once the engine is ready. It includes the KV cache.
    allocated_bytes: int
    reserved_bytes: int
    # The classes that run the expert layers.
    experts: set[str]


def _load_random_weights(model: Model, device: torch.device) -> None:
    """vLLM's dummy weights are too small to route by, and differ with a kernel's padding."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class Loader(BaseModelLoader):  # type: ignore[misc]
        def download_model(self, model_config: Any) -> None:
            """There is nothing to download."""

        def load_weights(self, module: Any, model_config: Any) -> None:
            with device:
                module.load_weights(model.checkpoint())

    register_model_loader(_OPTIONS["load_format"])(Loader)


def _expert_classes(module: torch.nn.Module) -> set[str]:
    methods = [getattr(child, "quant_method", None) for child in module.modules()]
    kernels = [getattr(method, "moe_kernel", None) for method in methods]
    return {type(kernel.fused_experts).__name__ for kernel in kernels if kernel is not None}


def _start(model: Model, device: torch.device, folder: Path, plug_in: bool) -> StartUp:
    global _llm
    os.dup2(2, 1)  # vLLM logs to stdout, where the report goes
    os.environ.update(
        OFFLINE,
        RAGTILE_VLLM=str(int(plug_in)),
        RAGTILE_PORTABLE_KERNELS="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        # Neither engine may start faster by what the other has compiled.
        VLLM_CACHE_ROOT=str(folder / "vllm"),
        TRITON_CACHE_DIR=str(folder / "triton"),
        TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"),
    )
    start = time.perf_counter()
    import vllm
    from vllm.v1.executor import uniproc_executor

    # vLLM 0.26 would open a port, even for one rank.
    uniproc_executor.get_distributed_init_method = lambda *_: f"file://{folder}/store"
    _load_random_weights(model, device)
    (folder / "config.json").write_text(json.dumps(model.config))
    on_gpu = device.type == "cuda"
    _llm = vllm.LLM(str(folder), **_OPTIONS, **(_GPU_OPTIONS if on_gpu else _CPU_OPTIONS))
    return StartUp(
        time.perf_counter() - start,
        torch.cuda.memory_allocated(),
        torch.cuda.memory_reserved(),
        _llm.apply_model(_expert_classes)[0],
    )


def _generate(prompts: list[list[int]], tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )
    return _llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)


def seconds_to_generate(prompts: list[list[int]], tokens: int) -> float:
    start = time.perf_counter()
    _generate(prompts, tokens)
    return time.perf_counter() - start


def log_probabilities(prompt: list[int]) -> list[float]:
    """Those of each token but the first."""
    steps = _generate([prompt], 1, prompt_logprobs=0)[0].prompt_logprobs
    return [step[token].logprob for token, step in zip(prompt[1:], steps[1:], strict=True)]


class Engine:
    """It starts in the background, and stops when it is dropped."""

    def __init__(self, model: Model, device: torch.device, plug_in: bool) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        folder = Path(self._folder.name)
        self.start_up = self._process.submit(_start, model, device, folder, plug_in)

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        self.start_up.result()
        return self._process.submit(function, *arguments).result()

    def __del__(self) -> None:
        self._process.shutdown()  # waits, so that the next engine finds the memory free
        self._folder.cleanup()
