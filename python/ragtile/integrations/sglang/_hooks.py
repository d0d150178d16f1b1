"""Takes over a quantization method. SGLang's own still creates and loads the weights."""

import pkgutil
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

import ragtile
from ragtile.integrations._engines import CannotServeError, Log, take_over, view_of
from ragtile.integrations.sglang._plan import Plan, make_plan

LOG = Log("SGLang")


class RagtileMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Goes before one of SGLang's methods, and replaces its repacking and its kernel."""

    plan: Plan

    def process_weights_after_loading(self, layer: Any) -> None:
        LOG.summarize()

    def _read_stack(self, layer: Any, stack: str) -> ragtile.Quantized:
        scales = getattr(layer, f"{stack}_{self.plan.scales}")
        return view_of(getattr(layer, f"{stack}_weight"), scales, self.plan.format)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routing, options = dispatch_output.topk_output, self.plan.options
        if layer.with_bias:
            options = options | {
                "gate_up_bias": layer.w13_weight_bias.data,
                "down_bias": layer.w2_weight_bias.data,
            }
        gate_up, down = self._read_stack(layer, "w13"), self._read_stack(layer, "w2")
        # The dispatcher has made the ids local, with -1 for other ranks' experts.
        ids, weights = routing.topk_ids, routing.topk_weights
        rows = hidden = dispatch_output.hidden_states
        if (quantized := dispatch_output.hidden_states_pre_quant) is not None:
            # `hidden` may then be uninitialized. SGLang pads these rows to a multiple of 4.
            data, scales = (part[: len(hidden)] for part in quantized)
            rows = ragtile.Quantized(data, scales, "fp8_1x128")
            options = options | {"out": torch.empty_like(hidden)}
            if options["activation_format"] is None:
                rows = ragtile.dequantize(rows, hidden.dtype)
        return StandardCombineInput(ragtile.moe(rows, gate_up, down, ids, weights, **options))


def _offer(layer: Any) -> None:
    if getattr(layer, "offered_to_ragtile", False):
        return
    layer.offered_to_ragtile = True
    name = layer.layer_name or f"layers.{layer.layer_id}"
    try:
        plan = make_plan(layer)
    except CannotServeError as reason:
        LOG.decline(name, reason)
        return
    method = layer.quant_method
    take_over(method, RagtileMethod)
    method.plan = plan
    method.use_marlin = False  # it would have the weights padded
    method.fuse_routed_scaling_factor_in_topk = plan.router_scales
    LOG.serve(name, plan.label, plan.options["activation_format"])


def _before_weights(method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    _offer(layer)


def _after_layer(result: None, layer: Any, *args: Any, **kwargs: Any) -> None:
    _offer(layer)  # a layer with any other method gets its warning here
    if isinstance(layer.quant_method, RagtileMethod) and layer.quant_method.plan.format == "mxfp4":
        # SGLang pads I with scales of 1. With FP8 activations, those would round the small weights
        # that share their 128 columns.
        layer.w2_weight_scale.data.zero_()


def install() -> None:
    hooks = {
        "quantization.fp8.Fp8MoEMethod.create_weights": (_before_weights, HookType.BEFORE),
        "quantization.mxfp4.Mxfp4MoEMethod.create_weights": (_before_weights, HookType.BEFORE),
        "moe.fused_moe_triton.layer.FusedMoE.__init__": (_after_layer, HookType.AFTER),
    }
    # SGLang only logs a hook whose target is missing, and never misses an unused override.
    for name in (*hooks, "moe.fused_moe_triton.layer._fuses_routed_scaling_factor_in_topk"):
        pkgutil.resolve_name(f"sglang.srt.layers.{name}")
    for name in ("process_weights_after_loading", "apply"):
        getattr(FusedMoEMethodBase, name)
    for name, (hook, kind) in hooks.items():
        HookRegistry.register(f"sglang.srt.layers.{name}", hook, kind)
