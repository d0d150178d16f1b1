"""The expert layer of transformers, where it can be imported."""

from collections.abc import Callable

import torch
from torch import Tensor

from ragtile._bench.harness.candidate import Unavailable
from ragtile._bench.peers.pytorch import require_grouped_kernels
from ragtile._bench.problems.layers import Layer


def grouped_bf16(layer: Layer) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """Its `grouped_mm` experts, as a function of the layer's leaves."""
    require_grouped_kernels(layer.ids.device)
    try:
        from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen
    except ImportError as error:
        raise Unavailable(str(error)) from error

    problem = layer.problem
    config = qwen.Qwen3MoeConfig(
        num_experts=problem.experts,
        hidden_size=problem.h,
        moe_intermediate_size=problem.i,
        experts_implementation="grouped_mm",
    )
    with torch.device("meta"):
        experts = qwen.Qwen3MoeExperts(config)
    del experts.gate_up_proj, experts.down_proj

    def forward(hidden: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
        experts.gate_up_proj, experts.down_proj = gate_up, down
        result: Tensor = experts(hidden, layer.ids, weights)
        return result

    return forward
