"""One of vLLM's expert layers outside an engine, and the same layer in float64."""

import contextlib
from unittest import mock

import ragtile
import torch
from torch.nn.functional import silu
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config

EXPERTS, HIDDEN = 4, 256
NAME = "model.layers.0.mlp.experts"
_SHARD_IDS = {"gate": "w1", "up": "w3", "down": "w2"}


def quant_config(format, block=128):
    if format == "bf16":
        return None
    if format == "nvfp4":
        return ModelOptNvFp4Config.from_config({"quant_method": "modelopt", "quant_algo": "NVFP4"})
    return Fp8Config(True, "dynamic", weight_block_size=[block, block])


@contextlib.contextmanager
def _as_rank(rank, settings):
    config = VllmConfig()
    vars(config.parallel_config).update(settings)
    target = "vllm.model_executor.layers.fused_moe.config.get_tensor_model_parallel_rank"
    with set_current_vllm_config(config), mock.patch(target, return_value=rank):
        yield


def build_runner(config, intermediate=128, *, rank=0, ranks=1, top_k=2, parallel=None, **options):
    """The expert layer of one rank, with no weights yet."""
    with _as_rank(rank, parallel or {}):
        return FusedMoEFactory(
            EXPERTS,
            top_k,
            HIDDEN,
            intermediate,
            quant_config=config,
            tp_size=ranks,
            prefix=NAME,
            **{"params_dtype": torch.bfloat16} | options,
        )


def build(*args, **options):
    return build_runner(*args, **options).routed_experts


def dirty(layer):
    """As vLLM 0.26 leaves a layer that it is about to reload."""
    for parameter in layer.parameters():
        parameter.data.view(-1).view(torch.uint8).fill_(0xFF)  # NaN in every float type
    return layer


def random_weights(format, intermediate=128, *, gated=True):
    shapes = {"gate": (intermediate, HIDDEN), "down": (HIDDEN, intermediate)}
    if gated:
        shapes["up"] = shapes["gate"]
    weights = {}
    for name, (rows, columns) in shapes.items():
        # Each block of 128 gets a size of its own, so that a misplaced scale shows.
        sizes = torch.rand(EXPERTS, -(-rows // 128), -(-columns // 128)) + 0.3
        sizes = sizes.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :rows, :columns]
        values = torch.randn(sizes.shape) * sizes * 0.1
        weights[name] = values.bfloat16() if format == "bf16" else ragtile.quantize(values, format)
    return weights


def _parts(q):
    if isinstance(q, dict):
        return q
    if isinstance(q, torch.Tensor):
        return {"weight": q}
    if q.format == "nvfp4":
        return {"weight": q.data, "weight_scale": q.scales, "weight_scale_2": q.global_scale}
    return {"weight": q.data, "weight_scale_inv": q.scales}


def deliver(layer, weights):
    """Through vLLM's own loader, which takes this rank's part."""
    for name, stack in weights.items():
        for expert in range(EXPERTS):
            for part, tensor in _parts(stack[expert]).items():
                key = f"{'w2' if name == 'down' else 'w13'}_{part}"
                parameter = getattr(layer, key)
                parameter.weight_loader(parameter, tensor, key, _SHARD_IDS[name], expert)


def load(layer, weights):
    deliver(layer, weights)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def random_call(tokens=9, top_k=2):
    weights, ids = torch.randn(tokens, EXPERTS).softmax(1).topk(top_k)
    return torch.randn(tokens, HIDDEN, dtype=torch.bfloat16), weights, ids.int()


def _values(q):
    return (q if isinstance(q, torch.Tensor) else ragtile.dequantize(q, torch.float32)).double()


def reference(weights, x, topk_weights, topk_ids, activation=lambda gate, up: silu(gate) * up):
    matrices = {k: _values(q) for k, q in weights.items()}
    down = matrices.pop("down")[topk_ids]
    halves = [torch.einsum("th,tkih->tki", x.double(), m[topk_ids]) for m in matrices.values()]
    return torch.einsum("tki,tkhi,tk->th", activation(*halves), down, topk_weights.double())


def assert_close(result, expected, format):
    """FP8 activations cost about 4.5%, and BF16 ones under 1%."""
    assert (result - expected).norm() < (
        0.07 if format.startswith("fp8") else 0.01
    ) * expected.norm()
