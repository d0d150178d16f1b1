"""ragtile as the experts of vLLM's modular kernel, between a dispatcher's prepare and finalize."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

import ragtile
from ragtile import Quantized
from ragtile.integrations.vllm._plan import Plan

Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


def _rows(data: Tensor, scales: Tensor | None) -> Tensor | Quantized:
    return data if scales is None else Quantized(data, scales, "fp8_1x128")


def _yes(*_: Any) -> bool:
    return True


class _Experts(FusedMoEExpertsModular):  # type: ignore[misc]
    # `make_plan` has answered these questions for the layer before vLLM sees the class.
    _supports_current_device = staticmethod(_yes)
    _supports_no_act_and_mul = staticmethod(_yes)
    _supports_quant_scheme = staticmethod(_yes)
    _supports_activation = staticmethod(_yes)
    _supports_parallel_config = staticmethod(_yes)
    _supports_expert_bias = staticmethod(_yes)
    # The bits of a token's result never depend on its batch.
    _supports_batch_invariance = staticmethod(_yes)

    def __init__(self, plan: Plan, layer: Any, quant_config: Any, **sizes: int) -> None:
        super().__init__(layer.moe_config, quant_config, **sizes)
        self.plan, self.layer = plan, layer


class RagtileExperts(_Experts):
    """Takes `[tokens, H]`, and sums each token's experts."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, _: int, hidden: int, *others: Any) -> Shapes:
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **others: Any,
    ) -> None:
        if apply_router_weight_on_input:  # the dispatcher has applied them
            topk_weights = self.layer.ragtile_one.expand_as(topk_weights)
        gate_up, down, options = self.plan.operands(self.layer)
        rows = _rows(hidden_states, a1q_scale)
        ragtile.moe(
            rows,
            gate_up,
            down,
            topk_ids,
            topk_weights,
            expert_map=expert_map,
            out=output,
            **options,
        )


class RagtileBatchedExperts(_Experts):
    """Takes `[E, capacity, H]`, and leaves the routing weights and the sum to the dispatcher."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, capacity: int, _: int, hidden: int, topk: int, total: int, local: int, *others: Any
    ) -> Shapes:
        return (0,), (0,), (local, capacity, hidden)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **others: Any,
    ) -> None:
        gate_up, down, options = self.plan.operands(self.layer)
        rows, counts = _rows(hidden_states, a1q_scale), expert_tokens_meta.expert_num_tokens
        ragtile.masked_moe(rows, gate_up, down, counts, out=output, zero_tail=False, **options)
