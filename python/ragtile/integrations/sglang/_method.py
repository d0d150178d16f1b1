"""Takes over a quantization method. SGLang still loads the weights."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsMoEScheme

import ragtile
from ragtile.integrations._engines import CannotServeError, Log, take_over, takes_block_fp8
from ragtile.integrations._int4 import ExpertSizes, create_int4_weights
from ragtile.integrations._layouts import read_stack
from ragtile.integrations.sglang._plan import Plan, make_plan

LOG = Log("SGLang")


class RagtileMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Goes before one of SGLang's methods, and replaces its repacking and its kernel."""

    plan: Plan

    def process_weights_after_loading(self, layer: Any) -> None:
        LOG.summarize()

    def restore_weights_before_loading(self, layer: Any) -> None:
        """They have not been repacked."""

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routing, options = dispatch_output.topk_output, self.plan.options
        if layer.with_bias:
            options = options | {
                "gate_up_bias": layer.w13_weight_bias.data,
                "down_bias": layer.w2_weight_bias.data,
            }
        gate_up, down = (read_stack(layer, self.plan.layout, stack) for stack in ("w13", "w2"))
        # The dispatcher has made the ids local, with -1 for other ranks' experts.
        ids, weights = routing.topk_ids, routing.topk_weights
        rows = hidden = dispatch_output.hidden_states
        if (quantized := dispatch_output.hidden_states_pre_quant) is not None:
            # `hidden` may then be uninitialized. SGLang pads these rows to a multiple of 4.
            data, scales = (part[: len(hidden)] for part in quantized)
            rows = ragtile.Quantized(data, scales, "fp8_1x128")
            options = options | {"out": torch.empty_like(hidden)}
            if not takes_block_fp8(self.plan.layout.format, options["activation_format"]):
                rows = ragtile.dequantize(rows, hidden.dtype)
        return StandardCombineInput(ragtile.moe(rows, gate_up, down, ids, weights, **options))


class _Int4Scheme(CompressedTensorsMoEScheme):  # type: ignore[misc]
    """Goes before SGLang's scheme under another name, since its loader transposes for that name."""

    plan: Plan

    def create_weights(
        self, layer: Any, num_experts: int, params_dtype: torch.dtype, weight_loader: Any, **_: Any
    ) -> None:
        layout, hidden = self.plan.layout, layer.hidden_size
        assert layout.int4 is not None
        shard, gated = layer.intermediate_size_per_partition, layer.moe_runner_config.is_gated
        whole = shard if layer.use_presharded_weights else shard * layer.moe_tp_size
        sizes = ExpertSizes(num_experts, hidden, shard, gated, hidden, whole)
        create_int4_weights(layer, layout.int4, layout.block[1], sizes, params_dtype, weight_loader)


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
    if plan.layout.int4:
        scheme = layer.scheme
        scheme.__class__ = type("RagtileInt4MoE", (_Int4Scheme, type(scheme)), {})
        scheme.plan, scheme.fuse_routed_scaling_factor_in_topk = plan, plan.router_scales
    LOG.serve("expert layer", name, plan.layout.label, plan.options["activation_format"])


def before_weights(method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    _offer(layer)


def after_layer(result: None, layer: Any, *args: Any, **kwargs: Any) -> None:
    _offer(layer)  # a layer with any other method gets its warning here
    method = layer.quant_method
    if isinstance(method, RagtileMethod) and method.plan.layout.format == "mxfp4":
        # SGLang pads I with scales of 1. With FP8 activations, those would round the small weights
        # that share their 128 columns.
        layer.w2_weight_scale.data.zero_()
