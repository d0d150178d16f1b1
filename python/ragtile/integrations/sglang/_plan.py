"""Whether ragtile can run a layer, and how. SGLang asks before it has any weights."""

from dataclasses import dataclass
from typing import Any

from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsFusedMoEMethod,
)
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.mxfp4 import Mxfp4MoEMethod
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_lora, process_model_config
from sglang.srt.utils import is_cpu

from ragtile.integrations._engines import CannotServeError, activation_format, check_alignment
from ragtile.integrations._int4 import Int4Source
from ragtile.integrations._layouts import Layout, int4_layout, plain_layout

# The others change what the router and the dispatcher deliver. Marlin is the default for 4 bits.
_RUNNERS = {
    UnquantizedFusedMoEMethod: ["auto", "triton"],
    Fp8MoEMethod: ["auto", "triton"],
    Mxfp4MoEMethod: ["auto", "triton", "marlin"],
    CompressedTensorsFusedMoEMethod: ["auto", "triton", "marlin"],
}
_INT4_SCHEMES = ("CompressedTensorsWNA16MoE", "CompressedTensorsWNA16TritonMoE")


@dataclass(frozen=True)
class Plan:
    layout: Layout
    options: dict[str, Any]  # for `moe`
    router_scales: bool  # the router must apply the routed scaling factor


def check_no_lora() -> None:
    if get_lora().enable_lora or get_lora().lora_paths:
        raise CannotServeError("LoRA is enabled")


def _check_engine(layer: Any) -> None:
    method, config = type(layer.quant_method), layer.moe_runner_config
    if method not in _RUNNERS:
        raise CannotServeError(f"ragtile does not read the weights of {method.__name__}")
    if not get_moe_a2a_backend().is_none():
        raise CannotServeError(f"--moe-a2a-backend is {get_moe_a2a_backend().value}, not none")
    if (runner := get_moe_runner_backend().value) not in _RUNNERS[method]:
        raise CannotServeError(f"--moe-runner-backend is {runner}, not one of {_RUNNERS[method]}")
    check_no_lora()
    if type(layer).__name__ != "FusedMoE":
        raise CannotServeError(f"{type(layer).__name__} chooses its own kernels")
    if process_model_config().hf_config.model_type.startswith("inkling"):
        raise CannotServeError("the model chooses its own kernels")
    if config.no_combine or config.no_combine_rows:
        raise CannotServeError("the model sums the experts' results itself")
    if config.apply_router_weight_on_input:
        raise CannotServeError("its routing weights multiply the input")


def _gating(config: Any) -> dict[str, Any]:
    alpha, beta, limit = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit
    if config.activation == "silu" and config.is_gated:
        if alpha is None and beta is None and limit is None:
            return {"clamp": config.swiglu_limit}
        if alpha == 1.702 and beta in (None, 1):
            return {
                "activation": "quick_gelu",
                "clamp": limit,
                "up_offset": 1.0,
                "interleaved": config.gate_up_interleaved,
            }
    raise CannotServeError(
        f"the plug-in lacks its activation, {'gated' if config.is_gated else 'plain'} "
        f"{config.activation} with limit {limit}, alpha {alpha} and beta {beta}"
    )


def _check_block_fp8(layer: Any) -> None:
    method, intermediate = layer.quant_method, layer.intermediate_size_per_partition
    if (
        method.use_mxfp8
        or method.is_fp4_expert
        or not method.quant_config.is_checkpoint_fp8_serialized
        or list(method.weight_block_size or ()) != [128, 128]
    ):
        raise CannotServeError("its checkpoint is not FP8 in blocks of [128, 128]")
    if layer.with_bias:
        raise CannotServeError("it has biases, in block FP8")
    if intermediate % 128:
        raise CannotServeError(
            f"I is {intermediate} on each rank, which is not whole FP8 blocks; try --ep-size"
        )


def _int4_layout(layer: Any) -> Layout:
    if (name := type(layer.scheme).__name__) not in _INT4_SCHEMES:
        raise CannotServeError(f"ragtile does not read the weights of {name}")
    if layer.with_bias:
        raise CannotServeError("it has biases, in INT4")
    source = Int4Source.of_compressed_tensors(layer.scheme, layer.scheme.sym)
    return int4_layout(source, layer.hidden_size, layer.intermediate_size_per_partition)


def _layout(layer: Any) -> Layout:
    method = type(layer.quant_method)
    if method is UnquantizedFusedMoEMethod:
        return plain_layout(layer.params_dtype)
    if method is Fp8MoEMethod:
        _check_block_fp8(layer)
        return Layout("block FP8", "fp8_128x128", scales="weight_scale_inv")
    if method is Mxfp4MoEMethod:
        return Layout("MXFP4", "mxfp4")
    return _int4_layout(layer)


def make_plan(layer: Any) -> Plan:
    """Changes nothing, so that SGLang can still take the layer."""
    _check_engine(layer)
    config, intermediate = layer.moe_runner_config, layer.intermediate_size_per_partition
    layout = _layout(layer)
    if layout.format == "mxfp4" and not is_cpu():
        intermediate += -intermediate % 64  # SGLang pads it with zeros
    check_alignment(layout.format, layer.hidden_size, intermediate)
    options = _gating(config)
    options["activation_format"] = activation_format(layout.format, "cpu" if is_cpu() else "cuda")
    # On a CPU, SGLang's models apply this factor to the result themselves.
    router_scales = not is_cpu() and config.routed_scaling_factor not in (None, 1)
    return Plan(layout, options, router_scales)
