"""Offers a loaded model's dense layers, routers and shared experts to ragtile."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from ragtile.integrations._engines import CannotServeError
from ragtile.integrations._wrapping import Method
from ragtile.integrations.vllm._linear import adopt_linear
from ragtile.integrations.vllm._method import LOG, RagtileMethod
from ragtile.integrations.vllm._runner import adopt_runner


def _offer_dense_layers(model: torch.nn.Module, device: torch.device) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and not isinstance(layer, GateLinear):
            try:
                if get_current_vllm_config().lora_config is not None:
                    raise CannotServeError("LoRA is enabled")
                LOG.serve("dense layer", name, *adopt_linear(layer, device))
            except CannotServeError as reason:
                LOG.decline(name, reason)


def _offer_runners(model: torch.nn.Module) -> None:
    for name, runner in model.named_modules():
        if isinstance(runner, MoERunner) and isinstance(runner._quant_method, RagtileMethod):
            try:
                has_shared_expert = adopt_runner(runner)
            except CannotServeError as reason:
                LOG.decline(f"the router of {name}", reason)
                continue
            LOG.serve("router", name)
            if has_shared_expert:
                LOG.serve("shared expert", name)


def process_weights(original: Method, model: Any, model_config: Any, device: torch.device) -> None:
    """Stands around the step in which vLLM's loader repacks weights for its kernels."""
    _offer_dense_layers(model, device)
    original(model, model_config, device)
    _offer_runners(model)
    LOG.summarize()
