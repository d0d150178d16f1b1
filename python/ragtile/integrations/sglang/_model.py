"""Offers a loaded model's dense layers and routers to ragtile."""

import functools
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import use_intel_amx_backend
from torch import Tensor

import ragtile
from ragtile.integrations._dense import check_dense, dense_weight, other_format
from ragtile.integrations._engines import CannotServeError, take_over
from ragtile.integrations._routing import routing_options
from ragtile.integrations.sglang._method import LOG, RagtileMethod
from ragtile.integrations.sglang._plan import check_no_lora

# These blocks hand their gate's logits to `topk` as they are, and to nothing else.
_GATES = {
    "DeepseekV2MoE": "gate",
    "Glm4MoeSparseMoeBlock": "gate",
    "GptOssSparseMoeBlock": "router",
    "MixtralMoE": "gate",
    "Qwen2MoeSparseMoeBlock": "gate",
    "Qwen3MoeSparseMoeBlock": "gate",
}


class _LinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Goes before one of SGLang's methods, which has left the weights as they were loaded."""

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
        if not isinstance(x, Tensor):  # the kernel before has quantized it, for SGLang's own
            return super().apply(layer, x, bias)
        scales = getattr(layer, "weight_scale_inv", None)
        return ragtile.linear(x, dense_weight(layer.weight, scales), bias)


class _Gate(torch.nn.Module):
    """Passes the rows on in place of logits, so that one kernel can multiply and choose."""

    def forward(self, rows: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (rows, None) if isinstance(self, LinearBase) else rows


def _adopt_linear(layer: Any) -> tuple[str, str]:
    check_no_lora()
    method = layer.quant_method
    name, scales = type(method).__name__, getattr(layer, "weight_scale_inv", None)
    if name == "Fp8LinearMethod" and list(method.weight_block_size or ()) == [128, 128]:
        is_repacked = method.use_marlin or method.use_mxfp8
    elif name == "UnquantizedLinearMethod":
        is_repacked = False
    else:
        raise other_format(name)
    if is_repacked or use_intel_amx_backend(layer):
        raise CannotServeError("its weights are packed for another kernel")
    kind = check_dense(layer.weight, scales, layer.weight.device)
    take_over(method, _LinearMethod)
    return kind


def _routing(block: Any, gate: Any) -> dict[str, Any]:
    if (
        type(block.topk) is not TopK
        or getattr(gate, "e_score_correction_bias_vl", None) is not None
    ):
        raise CannotServeError("ragtile lacks the rule of its router")
    config = block.topk.topk_config
    has_bias, is_grouped = config.correction_bias is not None, config.use_grouped_topk
    if (
        config.custom_routing_function is not None
        or config.output_format != TopKOutputFormat.STANDARD
        or (has_bias and not is_grouped)
        or envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get()
        or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
        or get_exec().moe.ep_dispatch_algorithm == "fake"
    ):
        raise CannotServeError("ragtile lacks the rule of its router")
    if config.num_shared_topk_slots:
        raise CannotServeError(
            "its router also chooses the shared experts; try --disable-shared-experts-fusion"
        )
    scale = config.routed_scaling_factor if config.apply_routed_scaling_factor_on_output else None
    return routing_options(
        len(gate.weight),
        config.top_k,
        # With a bias, SGLang takes the sigmoid even if the model leaves this at its default.
        "sigmoid" if has_bias and config.scoring_func == "softmax" else config.scoring_func,
        config.renormalize,
        has_choice_bias=has_bias,
        groups=config.num_expert_group if is_grouped else None,
        top_groups=config.topk_group,
        scale=scale or 1.0,
    )


def _route(
    gate: Any, config: Any, options: dict[str, Any], *, gating_output: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    biases = {"bias": getattr(gate, "bias", None), "choice_bias": config.correction_bias}
    options = options | {name: bias.data for name, bias in biases.items() if bias is not None}
    return ragtile.route(gating_output, gate.weight.data, **options)


def _adopt_router(block: Any) -> None:
    if (name := type(block).__name__) not in _GATES:
        raise CannotServeError(f"{name} may do more with its router's logits than choose by them")
    gate = getattr(block, _GATES[name])
    is_quantized = (
        isinstance(gate, LinearBase) and type(gate.quant_method) is not UnquantizedLinearMethod
    )
    if is_quantized or use_intel_amx_backend(gate):
        raise CannotServeError("its router is not a plain linear layer")
    options, config = _routing(block, gate), block.topk.topk_config
    take_over(gate, _Gate)
    # SGLang then masks, records and maps the ids as it does its own.
    config.custom_routing_function = functools.partial(_route, gate, config, options)
    config.use_grouped_topk = config.apply_routed_scaling_factor_on_output = False


def offer_model(result: None, runner: Any, *args: Any, **kwargs: Any) -> None:
    for name, module in runner.model.named_modules():
        method = getattr(getattr(module, "experts", None), "quant_method", None)
        try:
            if isinstance(method, RagtileMethod):
                name = f"{name}.topk"
                _adopt_router(module)
                LOG.serve("router", name)
            elif isinstance(module, LinearBase) and not isinstance(module, _Gate):
                LOG.serve("dense layer", name, *_adopt_linear(module))
        except CannotServeError as reason:
            LOG.decline(name, reason)
    LOG.summarize()
