"""Gives single tokens a routing from a trace, with or without the plug-in, also in CUDA graphs."""

import functools
from typing import Any

import torch
from torch import Tensor

from ragtile._bench.problems.routing import STEPS


class ForcedRouting:
    """The routers still run. Following the trace adds three small kernels to a step."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

        routers = [each.router for each in model.modules() if isinstance(each, MoERunner)]
        ids = torch.arange(routers[0].top_k, dtype=torch.int32, device=device)
        self._trace = ids.repeat(STEPS, len(routers), 1)
        self._ids = self._trace[:1].clone()
        self._steps = torch.zeros(1, dtype=torch.int64, device=device)
        for layer, router in enumerate(routers):
            router.select_experts = functools.partial(self._select, router.select_experts, layer)

    def _select(self, original: Any, layer: int, *args: Any, **kwargs: Any) -> Any:
        weights, ids = original(*args, **kwargs)
        if len(ids) != 1:
            return weights, ids
        if layer == 0:
            torch.index_select(self._trace, 0, self._steps % STEPS, out=self._ids)
            self._steps.add_(1)
        return weights, self._ids[0, layer : layer + 1].to(ids.dtype)

    def follow(self, trace: Tensor) -> int:
        """Starts a trace. Returns the number of steps since the previous one started."""
        steps = int(self._steps)
        self._trace.copy_(trace)
        self._steps.zero_()
        return steps
