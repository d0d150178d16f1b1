"""Plain PyTorch for the compiled operators that a small model needs outside its experts."""

from types import SimpleNamespace

import torch


def _store(key, value, key_cache, value_cache, slots, *args, **kwargs):
    block_size = key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def _attend(*, query, key_cache, value_cache, output, scale, sliding_window, **batch):
    """It leaves out attention sinks, which the tiny models make negligible."""
    starts = batch["query_start_loc"].tolist()
    for request, length in enumerate(batch["seq_lens"].tolist()):
        rows = slice(starts[request], starts[request + 1])
        q = query[rows].float().transpose(0, 1)
        blocks = batch["block_table"][request, : -(-length // key_cache.shape[2])].long()
        k, v = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
        age = torch.arange(length - q.shape[1], length)[:, None] - torch.arange(length)
        hidden = (age < 0) | (age >= (sliding_window if sliding_window > 0 else length))
        scores = (q @ k.mT * scale).masked_fill(hidden, -torch.inf)
        output[rows] = (scores.softmax(2) @ v).transpose(0, 1)


def _topk_softmax(weights, ids, _, logits, renormalize=False, *args, **kwargs):
    chosen = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(chosen.values / (chosen.values.sum(1, keepdim=True) if renormalize else 1))
    ids.copy_(chosen.indices)


def _auto_round_method(scheme, layer):
    build = scheme._build_gptq_method if scheme.layer_config.is_gptq else scheme._build_awq_method
    return build(layer)


def install():
    from vllm import _custom_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.router import grouped_topk_router, router_factory
    from vllm.model_executor.layers.quantization.inc.schemes.inc_wna16_moe import INCWNA16MoEScheme
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.cpu_attn import ops as attention

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    attention.cpu_attn_get_scheduler_metadata = lambda **sizes: None
    attention.cpu_attn_reshape_and_cache = _store
    attention.cpu_attention_with_kv_cache = _attend
    _custom_ops.topk_softmax = _topk_softmax
    # vLLM then builds the routers that it would on a GPU. It would compile the grouped one.
    router_factory.current_platform = SimpleNamespace(is_cpu=lambda: False)
    grouped_topk_router.grouped_topk = grouped_topk_router.grouped_topk.__wrapped__
    # vLLM chooses a kernel for each block FP8 layer before the plug-in takes it.
    linear.CPUFp8BlockLinearKernel.is_supported = classmethod(lambda *_: (True, None))
    # On a CPU, vLLM would build AutoRound's experts as if they were not quantized.
    INCWNA16MoEScheme._build_cpu_method = _auto_round_method
    # Ranks then talk over gloo, and not through the compiled shared memory.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
    # A new process to inspect each architecture would double the tests' time.
    registry._run_in_subprocess = lambda function: function()
