"""vLLM 0.26's own expert layer, given the bits of ragtile's weights, where it can be imported."""

import json
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ragtile._bench.harness.candidate import Unavailable
from ragtile._bench.peers import vllm_runtime
from ragtile._bench.problems.tokens import MXFP4_BY_FP8, Batch, Experts
from ragtile._bench.problems.weights import BF16, BLOCK_FP8, INT4, Weights

_TRITON_FORMATS = (BLOCK_FP8, BF16)


def _quantization(experts: Experts) -> Any:
    from vllm.model_executor.layers.quantization import auto_gptq, fp8, modelopt, mxfp4

    if experts.model.gpt_oss:
        return mxfp4.GptOssMxfp4Config()
    if experts.format == BF16:
        return None
    if experts.stored in INT4:  # as GPTQ, since vLLM 0.26 gives Humming no compressed-tensors INT4
        group = int(experts.stored.removeprefix("int4_g"))
        settings = {"bits": 4, "group_size": group, "desc_act": False, "sym": True}
        return auto_gptq.AutoGPTQConfig.from_config(settings)
    if experts.stored == "nvfp4":
        return modelopt.ModelOptNvFp4Config("NVFP4", True)
    stored = {BLOCK_FP8: None, "mxfp4": "mxfp4"}[experts.stored]
    return fp8.Fp8Config(True, "dynamic", weight_block_size=[128, 128], store_dtype=stored)


def fill(target: Tensor, source: Tensor, parts: int) -> None:
    """Copies bits into a parameter that vLLM may have padded. It pads each part of the rows."""
    target, source = (t.unflatten(1, (parts, -1)) for t in (target, source.view(target.dtype)))
    if target.shape != source.shape:
        target.zero_()
    target[tuple(map(slice, source.shape))].copy_(source)


def _load_stack(layer: Any, prefix: str, weights: Weights, parts: int) -> None:
    def parameter(name: str) -> Tensor:
        tensor: Tensor = getattr(layer, f"{prefix}_{name}").data
        return tensor

    if isinstance(weights, Tensor):
        fill(parameter("weight"), weights, parts)
    elif weights.format in INT4:  # GPTQ's tensors are transposed
        parameter("qweight").copy_(weights.data.view(torch.int32).mT)
        parameter("scales").copy_(weights.scales.mT)
    else:
        fill(parameter("weight"), weights.data, parts)
        scales = "weight_scale_inv" if weights.format == BLOCK_FP8 else "weight_scale"
        fill(parameter(scales), weights.scales, parts)
        if weights.global_scale is not None:
            second = parameter("weight_scale_2").view(weights.shape[0], -1)
            second.copy_(weights.global_scale.reshape(-1, 1))
            parameter("input_scale").fill_(1)


def _load(layer: Any, experts: Experts) -> None:
    for prefix, weights, bias, parts in (
        ("w13", experts.gate_up, "gate_up_bias", 1 if experts.model.gpt_oss else 2),
        ("w2", experts.down, "down_bias", 1),
    ):
        _load_stack(layer, prefix, weights, parts)
        if bias in experts.biases:
            fill(getattr(layer, f"{prefix}_bias").data, experts.biases[bias], parts)
    layer.quant_method.process_weights_after_loading(layer)


def _build(experts: Experts, backend: str) -> tuple[Any, Any]:
    if experts.format == MXFP4_BY_FP8:
        raise Unavailable("these kernels of its own multiply MXFP4 only by BF16")
    device, model = experts.down.device, experts.model
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import FusedMoE

    config = VllmConfig()
    config.kernel_config.moe_backend = backend
    # All that the layer reads of a model's configuration, which would need a checkpoint.
    config.model_config = SimpleNamespace(dtype=torch.bfloat16, quantization_config=None)
    with set_current_vllm_config(config):
        with device:
            layer = FusedMoE(
                model.experts,
                model.top_k,
                model.h,
                model.i,
                params_dtype=torch.bfloat16,
                quant_config=_quantization(experts),
                prefix="experts",
                has_bias=model.gpt_oss,
                activation="swigluoai" if model.gpt_oss else "silu",
                renormalize=False,  # or it picks a kernel that does its own routing
            ).routed_experts
        _load(layer, experts)
    return layer, config


def _call(
    batch: Batch, backend: str, applies: bool, only: str, **environment: str
) -> Callable[[], Tensor]:
    """Where vLLM pads H, the input is padded beforehand and the result stays padded."""
    vllm_runtime.require_vllm(batch.hidden.device)
    if not applies:
        raise Unavailable(f"the chosen kernel is timed only with {only}")
    experts = batch.experts
    key = f"vLLM {backend} {environment}"
    if key not in experts.converted:
        vllm_runtime.start(batch.hidden.device)
        with mock.patch.dict(os.environ, environment):
            experts.converted[key] = _build(experts, backend)
    layer, config = experts.converted[key]
    hidden = torch.nn.functional.pad(batch.hidden, (0, layer.hidden_size - experts.model.h))
    from vllm.forward_context import set_forward_context

    def run() -> Any:
        with set_forward_context(None, config):
            return layer.quant_method.apply(layer, hidden, batch.weights, batch.ids, None, None)

    return run


def triton(batch: Batch) -> Callable[[], Tensor]:
    return _call(batch, "triton", batch.experts.format in _TRITON_FORMATS, "block FP8 and BF16")


def triton_with_h200_tiles(batch: Batch) -> Callable[[], Tensor]:
    """vLLM has tuned these shapes only for the H200, which has the H100's SMs."""
    call = triton(batch)
    from vllm.model_executor.layers import fused_moe

    model = batch.experts.model
    dtype = "" if batch.experts.format == BF16 else ",dtype=fp8_w8a8,block_shape=[128,128]"
    name = f"E={model.experts},N={model.i},device_name=NVIDIA_H200{dtype}.json"
    path = Path(fused_moe.__file__).parent / "configs" / name
    if not path.exists():
        raise Unavailable("it has no H200 tiles for this shape")
    tuned = json.loads(path.read_text())
    nearest = min(filter(str.isdigit, tuned), key=lambda size: abs(int(size) - len(batch.ids)))

    def run() -> Tensor:
        with fused_moe.override_config(tuned[nearest]):
            return call()

    return run


def marlin(batch: Batch) -> Callable[[], Tensor]:
    return _call(batch, "marlin", batch.experts.format not in _TRITON_FORMATS, "4-bit weights")


def _require_humming() -> None:
    if find_spec("humming") is None:
        raise Unavailable("No module named 'humming'")


def humming(batch: Batch) -> Callable[[], Tensor]:
    """Later releases of vLLM choose it by default for most 4-bit weights."""
    _require_humming()
    return _call(batch, "humming", batch.experts.format not in _TRITON_FORMATS, "4-bit weights")


def humming_with_fp8_activations(batch: Batch) -> Callable[[], Tensor]:
    _require_humming()
    applies = batch.experts.is_w4a8 and batch.experts.stored == "mxfp4"
    rows = json.dumps({"dtype": "float8e4m3"})
    return _call(batch, "humming", applies, "MXFP4 by FP8", VLLM_HUMMING_INPUT_QUANT_CONFIG=rows)


def matmul_ogs(batch: Batch) -> Callable[[], Tensor]:
    """OpenAI's Triton kernel, as vLLM bundles it."""
    return _call(batch, "triton", batch.experts.model.gpt_oss, "gpt-oss")
