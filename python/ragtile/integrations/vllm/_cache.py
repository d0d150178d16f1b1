"""A worker's expert cache: made between building a model and loading it, and reported on."""

import functools
import time
import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import base_loader, dummy_loader, reload, weight_utils
from vllm.model_executor.model_loader.reload import layerwise
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ragtile import ExpertCache
from ragtile.integrations._engines import EXPERT_CACHE, expert_cache_bytes
from ragtile.integrations._pool import (
    LayerShape,
    check_host_memory,
    check_size,
    free_bytes,
    make_cache,
    share_in_words,
    size_of_all,
)
from ragtile.integrations._wrapping import Method, wrap
from ragtile.integrations.vllm._cached_layer import CachedMethod
from ragtile.integrations.vllm._method import LOG


class _Worker:
    """What a worker has loaded. A draft model shares the pool of the model before it."""

    loading: ClassVar["_Worker"]  # the latest, since a process may start several engines in turn

    def __init__(self) -> None:
        self._cache: weakref.ref[ExpertCache] | None = None  # The layers keep it alive.
        self.has_model = False
        self.layers: list[LayerShape] = []
        self._reported, self._report_time = (0, 0), 0.0

    @property
    def cache(self) -> ExpertCache | None:
        return None if self._cache is None else self._cache()

    @cache.setter
    def cache(self, cache: ExpertCache) -> None:
        self._cache = weakref.ref(cache)

    def report_if_due(self) -> None:
        """Reading the counts waits for the device, so this is seldom."""
        if (cache := self.cache) is None or (now := time.monotonic()) < self._report_time:
            return
        is_first, self._report_time = not self._report_time, now + envs.VLLM_LOG_STATS_INTERVAL
        before, self._reported = self._reported, cache.stats()
        hits, misses = (new - old for new, old in zip(self._reported, before, strict=True))
        if hits + misses and not is_first:  # The first counts are those of vLLM's warm-up.
            LOG.info(
                f"ragtile's expert cache hit rate: {hits / (hits + misses):.1%} "
                f"of the last {hits + misses:,} reads"
            )


_Worker.loading = _Worker()


def _cached_layers(model: torch.nn.Module) -> list[Any]:
    layers = (module for module in model.modules() if isinstance(module, RoutedExperts))
    return [layer for layer in layers if isinstance(layer.quant_method, CachedMethod)]


def _check_options(config: Any) -> None:
    offload, parallel = config.offload_config, config.parallel_config
    is_batched = parallel.enable_expert_parallel and "low_latency" in parallel.all2all_backend
    for option, is_used in {
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "--enable-eplb": parallel.enable_eplb,
        f"--all2all-backend {parallel.all2all_backend}": is_batched,
    }.items():
        if is_used:
            raise ValueError(f"{EXPERT_CACHE} does not work with {option}; leave one of them out")


def _room(config: Any, device: torch.device) -> int | None:
    """The rest of the model has its memory by now."""
    if (free := free_bytes(device)) is None:
        return None
    if kv_bytes := config.cache_config.kv_cache_memory_bytes:  # vLLM then has no other budget
        return int(free - kv_bytes)
    total = torch.cuda.get_device_properties(device).total_memory
    budget = config.cache_config.gpu_memory_utilization * total
    return min(free, int(budget) - torch.cuda.memory_allocated(device))


def _ranks_on_host(parallel: Any) -> int:
    if parallel.distributed_executor_backend == "ray":  # which does not say where they are
        return 1
    return int(parallel.local_world_size * max(parallel.data_parallel_size_local, 1))


def _build_model(original: Method, vllm_config: Any, **options: Any) -> Any:
    if (nbytes := expert_cache_bytes()) is None:
        return original(vllm_config, **options)
    _check_options(vllm_config)
    model, parallel = original(vllm_config, **options), vllm_config.parallel_config
    worker = _Worker.loading
    is_draft, worker.has_model = worker.has_model, True
    if not (layers := _cached_layers(model)):
        if is_draft or parallel.pipeline_parallel_size > 1:
            return model
        raise ValueError(
            f"{EXPERT_CACHE} is set, but {type(model).__name__} has none of vLLM's expert layers"
        )
    shapes = [layer.quant_method.shape_of(layer) for layer in layers]
    check_host_memory(EXPERT_CACHE, shapes, _ranks_on_host(parallel))
    worker.layers += shapes
    if (cache := worker.cache) is None:
        if vllm_config.speculative_config is None:  # Otherwise more experts may be to come.
            nbytes = min(nbytes, size_of_all(shapes))
        device = torch.empty(0, device=layers[0].moe_config.device).device
        room = _room(vllm_config, device)
        cache = worker.cache = make_cache(EXPERT_CACHE, nbytes, shapes, device, room)
    else:
        check_size(EXPERT_CACHE, cache.nbytes, worker.layers)
    model.ragtile_expert_cache = cache
    return model


def _process_weights(original: Method, model: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM would take each layer to the GPU and back."""
    if (cache := getattr(model, "ragtile_expert_cache", None)) is not None:
        for layer in _cached_layers(model):
            layer.quant_method.move_to_cache(layer, cache)
        LOG.info(share_in_words(cache, _Worker.loading.layers))
    original(model, *args, **kwargs)


def _fill_dummy(original: Method, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    """The CPU would take many minutes to draw a large model's values."""
    cache = _Worker.loading.cache
    is_drawn = tensor.is_floating_point() or "name" in kwargs  # vLLM 0.26 draws no integers
    if cache is None or not (tensor.is_cpu and tensor.dim() == 3 and is_drawn):
        original(tensor, *args, **kwargs)
        return
    values = torch.zeros_like(tensor.data, device=cache.device)
    vars(values).update(vars(tensor))
    original(values, *args, **kwargs)
    tensor.data.copy_(values)


def _refuse_direct_reload(original: Method, config: Any) -> Any:
    """It would write into the parameters. vLLM then reloads one layer at a time."""
    return original(config) if expert_cache_bytes() is None else EXPERT_CACHE


def _finish_reload(original: Method, model: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM would fill up a layer that got only some of its tensors with zeros, or with anything."""
    incomplete = []
    for layer in _cached_layers(model):
        progress = layerwise.get_layerwise_info(layer)
        missing = layer.quant_method.missing_from(layer, progress.loaded_weights)
        if progress.load_numel and missing:
            incomplete.append(f"{layer.layer_name} lacks {missing}")
            progress.load_numel = 0  # vLLM then leaves it as it was.
    original(model, *args, **kwargs)
    if incomplete:
        raise RuntimeError(
            f"with {EXPERT_CACHE}, a reload must have all of a layer's experts, but "
            f"{incomplete[0]}; {len(incomplete)} such layers keep their old weights"
        )


def _start_worker(original: Method, worker: Any) -> Any:
    worker.ragtile_worker = _Worker.loading = _Worker()
    return original(worker)


def _execute_model(original: Method, worker: Any, *args: Any, **kwargs: Any) -> Any:
    worker.ragtile_worker.report_if_due()
    return original(worker, *args, **kwargs)


def _stats(worker: Any) -> dict[str, int] | None:
    """None on a rank that has no experts."""
    cache = worker.ragtile_worker.cache
    return None if cache is None else dict(cache.stats()._asdict())


@functools.cache
def install_cache() -> None:
    wrap(base_loader, "initialize_model", _build_model)
    wrap(base_loader, "process_weights_after_loading", _process_weights)
    for module in (weight_utils, dummy_loader):
        wrap(module, "initialize_single_dummy_weight", _fill_dummy)
    if direct := getattr(reload, "direct", None):  # vLLM 0.26 has no such mode
        wrap(direct, "direct_reload_refusal", _refuse_direct_reload)
    wrap(layerwise, "finalize_layerwise_processing", _finish_reload)
    wrap(WorkerWrapperBase, "init_device", _start_worker)
    wrap(WorkerWrapperBase, "execute_model", _execute_model)
    WorkerWrapperBase.ragtile_worker = _Worker()  # for an engine that has already started
    WorkerWrapperBase.expert_cache_stats = _stats  # for `collective_rpc`
