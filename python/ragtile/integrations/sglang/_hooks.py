"""Where SGLang is changed, through its registry of hooks."""

import pkgutil
from typing import Any

from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ragtile.integrations.sglang._method import after_layer, before_weights
from ragtile.integrations.sglang._model import offer_model


def install() -> None:
    methods = (
        "unquant.UnquantizedFusedMoEMethod",
        "fp8.Fp8MoEMethod",
        "mxfp4.Mxfp4MoEMethod",
        "compressed_tensors.compressed_tensors.CompressedTensorsFusedMoEMethod",
    )
    hooks: dict[str, tuple[Any, Any]] = {
        f"layers.quantization.{method}.create_weights": (before_weights, HookType.BEFORE)
        for method in methods
    }
    hooks["layers.moe.fused_moe_triton.layer.FusedMoE.__init__"] = (after_layer, HookType.AFTER)
    hooks["model_executor.model_runner.ModelRunner.load_model"] = (offer_model, HookType.AFTER)
    # SGLang only logs a hook whose target is missing, and never misses an unused override.
    for name in (*hooks, "layers.moe.fused_moe_triton.layer._fuses_routed_scaling_factor_in_topk"):
        pkgutil.resolve_name(f"sglang.srt.{name}")
    for name in ("process_weights_after_loading", "apply"):
        getattr(FusedMoEMethodBase, name)
    for name, (hook, kind) in hooks.items():
        HookRegistry.register(f"sglang.srt.{name}", hook, kind)
