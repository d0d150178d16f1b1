"""A whole vLLM engine, with or without the plug-in, in a process of its own."""

import json
import multiprocessing
import os
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch

from ragtile._bench.peers.vllm_routing import ForcedRouting
from ragtile._bench.peers.vllm_runtime import OFFLINE
from ragtile._bench.problems.random_checkpoints import random_checkpoint
from ragtile._bench.problems.serving import DECODE_BATCHES, LONG_PROMPT, Model, Offload, Workload

_Result = TypeVar("_Result")

_OPTIONS = {
    "dtype": "bfloat16",
    "load_format": "ragtile_random",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,  # the rounds repeat their prompts
    "max_model_len": LONG_PROMPT + 64,
    "gpu_memory_utilization": 0.05,  # only checked against free memory, which other engines share
}
_GPU_OPTIONS = {
    "max_num_seqs": max(DECODE_BATCHES),
    "max_num_batched_tokens": 8192,
    "compilation_config": {"cudagraph_capture_sizes": list(DECODE_BATCHES)},
}
_CPU_OPTIONS = {
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "max_num_seqs": 4,
}
_OFFLOADED_GPU_OPTIONS = {"max_num_seqs": 8, "compilation_config": {"cudagraph_capture_sizes": [1]}}
_FIRST_STEPS = 5  # by then, every request is past its prompt
_TIMED_STEPS = 16
_TIMED_REPLAYS = 4

# In an engine's process.
_llm: Any = None
_routing: Any = None


@dataclass(frozen=True)
class StartUp:
    seconds: float
    # PyTorch's, once the engine is ready. It includes the KV cache.
    allocated_bytes: int
    reserved_bytes: int
    # The classes that run the expert layers.
    experts: set[str]


@dataclass(frozen=True)
class Seconds:
    whole: float  # for all the prompts of a prefill, or for one step of decoding
    # For that step's CUDA graph, which leaves out the output head, the sampler and the host.
    graph: float | None = None


def _prepare_offloaded(module: torch.nn.Module, offload: Offload, device: torch.device) -> None:
    global _routing
    _routing = ForcedRouting(module, device)
    if offload.limit_bytes is not None:  # Drawing the random weights took more than files would.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(offload.limit_bytes / total, 1.0))


def _offloading_options(offload: Offload, device: torch.device) -> dict[str, Any]:
    options: dict[str, Any] = dict(_OFFLOADED_GPU_OPTIONS) if device.type == "cuda" else {}
    if os.environ["RAGTILE_VLLM"] == "0":
        gibibytes = (offload.expert_bytes - offload.pool_bytes) / 2**30
        options |= {"cpu_offload_gb": gibibytes, "cpu_offload_params": {"experts"}}
    return options


def _load_random_weights(model: Model, device: torch.device) -> None:
    """vLLM's dummy weights are too small to route by, and differ with a kernel's padding."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class Loader(BaseModelLoader):  # type: ignore[misc]
        def download_model(self, model_config: Any) -> None:
            """There is nothing to download."""

        def load_weights(self, module: Any, model_config: Any) -> None:
            with device:
                module.load_weights(random_checkpoint(model.config))
            if model.offload is not None:
                _prepare_offloaded(module, model.offload, device)

    register_model_loader(_OPTIONS["load_format"])(Loader)


def _expert_classes(module: torch.nn.Module) -> set[str]:
    methods = [getattr(child, "quant_method", None) for child in module.modules()]
    kernels = [getattr(method, "moe_kernel", None) for method in methods]
    return {type(kernel.fused_experts).__name__ for kernel in kernels if kernel is not None}


def _import_vllm(model: Model, plug_in: bool) -> None:
    os.dup2(2, 1)  # vLLM logs to stdout, where the report goes
    os.environ.update(
        OFFLINE,
        RAGTILE_VLLM=str(int(plug_in)),
        RAGTILE_PORTABLE_KERNELS="1",
        RAGTILE_FP8_ACTIVATIONS=str(int(model.fp8_activations)),
        RAGTILE_EXPERT_CACHE=str(model.offload.pool_bytes if plug_in and model.offload else 0),
        VLLM_BATCH_INVARIANT=str(int(model.batch_invariant)),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        VLLM_DEEP_GEMM_WARMUP="skip",  # it compiles for every batch size, and we use a few
    )
    from vllm import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    # Given the class, vLLM needs no second process to inspect it.
    (name,) = model.config["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def _start(model: Model, device: torch.device, store: Path, work: Sequence[Workload]) -> StartUp:
    global _llm
    import vllm
    from vllm import envs
    from vllm.v1.executor import uniproc_executor

    start = time.perf_counter()
    # vLLM 0.26 would open a port, even for one rank.
    uniproc_executor.get_distributed_init_method = lambda *_: f"file://{store}"
    _load_random_weights(model, device)
    # The path is part of the key of vLLM's compiled graphs, which a second run should find.
    folder = Path(envs.VLLM_CACHE_ROOT, "ragtile_bench", model.name, os.environ["RAGTILE_VLLM"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config))
    options = _OPTIONS | (_GPU_OPTIONS if device.type == "cuda" else _CPU_OPTIONS)
    if model.offload is not None:
        options |= _offloading_options(model.offload, device)
    if os.environ["RAGTILE_VLLM"] == "0" and model.stock_experts != "auto":
        options |= {"moe_backend": model.stock_experts}
    _llm = vllm.LLM(str(folder), kv_cache_memory_bytes=model.cache_bytes, **options)
    start_up = StartUp(
        time.perf_counter() - start,
        torch.cuda.memory_allocated(),
        torch.cuda.memory_reserved(),
        _llm.apply_model(_expert_classes)[0],
    )
    for workload in work:  # the first run compiles kernels, which all engines then do at once
        run(workload)
    return start_up


def _requests(prompts: list[list[int]], tokens: int, **options: Any) -> tuple[Any, Any]:
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )
    return [{"prompt_token_ids": ids} for ids in prompts], sampling


def _graph_seconds() -> float | None:
    """Takes a step, and replays its graph on the same inputs. None unless it is one whole graph."""
    kind = torch.cuda.CUDAGraph
    with mock.patch.object(kind, "replay", autospec=True, side_effect=kind.replay) as replays:
        _llm.llm_engine.step()
    if replays.call_count != 1:
        return None
    (graph,) = replays.call_args.args
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    graph.replay()  # the GPU is then busy while the host launches the timed ones
    start.record()
    for _ in range(_TIMED_REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / _TIMED_REPLAYS


def _decode(prompts: list[list[int]]) -> Seconds:
    engine = _llm.llm_engine
    _llm.enqueue(*_requests(prompts, _FIRST_STEPS + _TIMED_STEPS + 2), use_tqdm=False)
    for _ in range(_FIRST_STEPS):
        engine.step()
    start = time.perf_counter()
    for _ in range(_TIMED_STEPS):
        engine.step()
    seconds = Seconds((time.perf_counter() - start) / _TIMED_STEPS, _graph_seconds())
    _llm.wait_for_completion(use_tqdm=False)
    return seconds


def run(workload: Workload) -> Seconds:
    prompts = workload.prompts()
    if workload.phase != "prefill":
        return _decode(prompts)
    start = time.perf_counter()
    _llm.generate(*_requests(prompts, 1), use_tqdm=False)
    return Seconds(time.perf_counter() - start)


def log_probabilities(prompt: list[int]) -> list[float]:
    """Those of each token but the first."""
    (result,) = _llm.generate(*_requests([prompt], 1, prompt_logprobs=0), use_tqdm=False)
    steps = result.prompt_logprobs
    return [step[token].logprob for token, step in zip(prompt[1:], steps[1:], strict=True)]


def follow(trace: list[list[list[int]]], steps: int = 0) -> int:
    """Takes some steps of a forced routing. Returns how many the previous one had taken."""
    before: int = _routing.follow(torch.tensor(trace))
    if steps:
        _llm.generate(*_requests([[0]], steps), use_tqdm=False)
    return before


def cache_counts() -> dict[str, int]:
    counts: dict[str, int] = _llm.collective_rpc("expert_cache_stats")[0]
    return counts


def peak_reserved_bytes() -> int:
    return torch.cuda.max_memory_reserved()


def _stop(process: ProcessPoolExecutor, folder: tempfile.TemporaryDirectory[str]) -> None:
    process.shutdown()  # waits, so that the next engine finds the memory free
    folder.cleanup()


class Engine:
    """It imports vLLM at once, loads its model after `start`, and does both in the background."""

    start_up: Future[StartUp]

    def __init__(self, model: Model, plug_in: bool) -> None:
        self._model = model
        self._folder = tempfile.TemporaryDirectory()
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.stop = weakref.finalize(self, _stop, self._process, self._folder)
        self._imported = self._process.submit(_import_vllm, model, plug_in)

    def start(self, device: torch.device, work: Sequence[Workload]) -> None:
        store = Path(self._folder.name, "store")
        self.start_up = self._process.submit(_start, self._model, device, store, work)

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        self._imported.result()
        self.start_up.result()
        return self._process.submit(function, *arguments).result()
