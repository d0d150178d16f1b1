"""Whether ragtile can run a layer, and how. vLLM asks before it has any weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.utils.platform_utils import num_compute_units
from vllm.v1.worker.ubatching import dbo_enabled

from ragtile import Quantized
from ragtile.integrations._engines import CannotServeError, activation_format, check_alignment
from ragtile.integrations._layouts import Layout, read_stack
from ragtile.integrations.vllm._weights import layout_of

DEEPEP = ("deepep_high_throughput", "deepep_low_latency")
_DISPATCHERS = ("allgather_reducescatter", *DEEPEP)
_PLAIN_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")
_GPT_OSS = "GptOssMxfp4MoEMethod"
_BY_ALPHA = {1.0: "silu", 1.702: "quick_gelu"}  # x * sigmoid(alpha * x)


def _compute_sms(config: Any) -> int | None:
    """While microbatches overlap, vLLM keeps some SMs for the dispatcher, by this rule."""
    kept: int = envs.VLLM_DBO_COMM_SMS
    communicator = get_ep_group().device_communicator if config.use_ep else None
    manager = communicator and communicator.all2all_manager
    if manager and (used := manager.max_sms_used()) is not None:
        kept = min(kept, used)
    return num_compute_units(torch.device(config.device).index or 0) - kept if kept else None


@dataclass(frozen=True)
class Plan:
    layout: Layout
    options: dict[str, Any]  # for `moe` and `masked_moe`
    intermediate: int  # on this rank, with any padding
    filled: int | None  # the part of that which is not padding, if the loader zeroes none
    has_bias: bool

    def stacks(self, layer: Any) -> tuple[Tensor | Quantized, Tensor | Quantized]:
        return read_stack(layer, self.layout, "w13"), read_stack(layer, self.layout, "w2")

    def operands(self, layer: Any) -> tuple[Tensor | Quantized, Tensor | Quantized, dict[str, Any]]:
        """`gate_up`, `down` and the options."""
        options = self.options
        if self.has_bias:
            biases = {"gate_up_bias": layer.w13_bias.data, "down_bias": layer.w2_bias.data}
            options = options | biases
        if dbo_enabled():
            options = options | {"max_sms": _compute_sms(layer.moe_config)}
        return *self.stacks(layer), options


def check_engine(config: Any) -> None:
    """The obstacles that do not depend on the weights."""
    parallel, engine = config.moe_parallel_config, get_current_vllm_config()
    # Ergo tells its kernel so only once the weights are loaded, and accepts none but vLLM's.
    if engine.model_config is not None and engine.model_config.hf_config.model_type == "ergo":
        raise CannotServeError("the model normalizes each expert's result before the sum")
    if config.is_lora_enabled:
        raise CannotServeError("LoRA is enabled")
    if engine.parallel_config.enable_elastic_ep:
        raise CannotServeError("elastic expert parallelism is enabled")
    dispatches = parallel.use_all2all_kernels or parallel.all2all_backend == "passthrough"
    if dispatches and parallel.all2all_backend not in _DISPATCHERS:
        raise CannotServeError(
            f"the all2all backend is {parallel.all2all_backend}, not one of {list(_DISPATCHERS)}"
        )


def _gating(layer: Any) -> dict[str, Any]:
    name = layer.activation.value
    limit, alpha, beta = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if name == "swigluoai" and limit in (None, 7) and alpha in (None, 1.702) and beta in (None, 1):
        return {"activation": "quick_gelu", "clamp": 7.0, "up_offset": 1.0, "interleaved": True}
    if name == "swigluoai_uninterleave" and (alpha is None or alpha in _BY_ALPHA):
        return {"activation": _BY_ALPHA[alpha or 1.0], "clamp": limit, "up_offset": beta or 0.0}
    # vLLM's kernels disagree on what a limit, an alpha or a beta means anywhere else.
    if alpha in (None, 1) and beta in (None, 0):
        if name == "silu":
            return {"activation": name, "clamp": limit}
        if limit is None and (function := name.removesuffix("_no_mul")) in _PLAIN_ACTIVATIONS:
            return {"activation": function, "gated": function == name}
    raise CannotServeError(
        f"ragtile lacks its activation, {name} with limit {limit}, alpha {alpha} and beta {beta}"
    )


def _intermediate(config: Any, method: Any, layout: Layout) -> int:
    """The size of a rank's shard. Some loaders can deal out whole blocks, and pad with zeros."""
    size: int = config.intermediate_size_per_partition
    if type(method).__name__ == _GPT_OSS:
        return size + -size % 32
    if layout.format != "fp8_128x128" or size % 128 == 0:
        return size
    if config.intermediate_size % 128:
        raise CannotServeError(f"I is {config.intermediate_size}, which is not whole FP8 blocks")
    if config.has_bias or not hasattr(config, "tp_shard_with_padding"):
        raise CannotServeError(
            f"I is {size} on each rank, which this vLLM cannot pad to whole FP8 blocks; "
            "try --enable-expert-parallel"
        )
    return size + -size % 128


def make_plan(layer: Any, method: Any, *, any_kernels: bool = False) -> Plan:
    """Changes nothing, so that vLLM can still take the layer."""
    config, layout = layer.moe_config, layout_of(layer, method)
    options = _gating(layer)
    options["activation_format"] = activation_format(
        layout.format, config.device, any_kernels=any_kernels
    )
    if config.has_bias and not layout.biases:
        raise CannotServeError(f"it has biases, which ragtile does not load beside {layout.label}")
    if (layout.matrix_scales or layout.int4) and options.get("interleaved"):
        raise CannotServeError(f"its gate and up rows alternate, in {layout.label}")
    is_gpt_oss = type(method).__name__ == _GPT_OSS
    if config.moe_parallel_config.enable_eplb:
        if layout.matrix_scales:
            raise CannotServeError(
                f"EPLB would move {layout.label} experts without ragtile's scales"
            )
        if is_gpt_oss or options.get("interleaved"):  # in whichever convention
            raise CannotServeError("EPLB is enabled, and vLLM's gpt-oss does not balance experts")
    intermediate, filled = _intermediate(config, method, layout), None
    check_alignment(layout.format, config.hidden_dim, intermediate)
    if is_gpt_oss:
        filled = min(max(config.intermediate_size - config.tp_rank * intermediate, 0), intermediate)
    return Plan(layout, options, intermediate, filled, config.has_bias)
