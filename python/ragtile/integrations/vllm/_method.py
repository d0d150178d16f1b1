"""Takes over a quantization method. vLLM still loads the weights."""

import inspect
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.all2all_utils import (
    maybe_make_prepare_finalize,
    maybe_roundup_layer_hidden_size,
)
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEKernel,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular

import ragtile
from ragtile.integrations._engines import Log, take_over, takes_block_fp8
from ragtile.integrations._int4 import ExpertSizes, create_int4_weights
from ragtile.integrations.vllm._experts import RagtileBatchedExperts, RagtileExperts
from ragtile.integrations.vllm._plan import DEEPEP, Plan
from ragtile.integrations.vllm._weights import keep, spread_matrix_scales, zero_padding

LOG = Log("vLLM")


class RagtileMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Goes before one of vLLM's methods, and replaces all that depends on its choice of kernel."""

    plan: Plan
    moe: Any
    moe_kernel: Any
    moe_quant_config: Any

    is_monolithic = False
    skip_forward_padding = False
    has_unpadded_output = False
    supports_eplb = True  # `make_plan` declines the layers for which it is not so

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: Any,
    ) -> tuple[int, int]:
        hidden_size = maybe_roundup_layer_hidden_size(hidden_size, act_dtype, moe_parallel_config)
        return hidden_size, self.plan.intermediate

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        layout, config = self.plan.layout, self.moe
        shard = num_experts, hidden_size, intermediate_size_per_partition
        if layout.int4 is None:
            super().create_weights(layer, *shard, params_dtype, **extra_weight_attrs)
            return
        whole = config.hidden_dim_unpadded, config.intermediate_size
        sizes = ExpertSizes(*shard, config.is_act_and_mul, *whole)
        loader = extra_weight_attrs["weight_loader"]
        create_int4_weights(layer, layout.int4, layout.block[1], sizes, params_dtype, loader)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """What the dispatcher does to the tokens. ragtile quantizes any that arrive plain."""
        parallel = self.moe.moe_parallel_config
        if (
            parallel.use_all2all_kernels
            and parallel.all2all_backend in DEEPEP
            and takes_block_fp8(self.plan.layout.format, self.plan.options["activation_format"])
            and self.moe.in_dtype == torch.bfloat16  # the result's type for FP8 rows
            and self.moe.hidden_dim % 128 == 0
        ):
            return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
        return FusedMoEQuantConfig.make()

    def prepare_weights(self, layer: Any) -> None:
        zero_padding(layer, self.plan.layout, self.plan.filled)
        spread_matrix_scales(layer, self.plan.layout)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.prepare_weights(layer)
        if layer.apply_router_weight_on_input:
            keep(layer, "ragtile_one", torch.ones((), dtype=torch.float32, device=self.moe.device))
        if self.moe_kernel is None:  # a reload keeps it
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            dispatcher = maybe_make_prepare_finalize(
                moe=self.moe,
                quant_config=self.moe_quant_config,
                routing_tables=layer._expert_routing_tables(),
                allow_new_interface=True,
            )
            self.moe_kernel = self.make_kernel(layer, dispatcher)
        LOG.summarize()

    def make_kernel(self, layer: Any, dispatcher: Any) -> Any:
        common = self.plan, layer, self.moe_quant_config
        if dispatcher.activation_format != FusedMoEActivationFormat.BatchedExperts:
            return FusedMoEKernel(dispatcher, RagtileExperts(*common))
        experts = RagtileBatchedExperts(
            *common,
            max_num_tokens=dispatcher.max_num_tokens_per_rank(),
            num_dispatchers=dispatcher.num_dispatchers(),
        )
        return FusedMoEKernel(dispatcher, experts)

    def is_local(self, layer: Any) -> bool:
        """Whether the dispatcher has nothing to do."""
        alone = type(self.moe_kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
        return alone and not layer.apply_router_weight_on_input

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        if self.is_local(layer):
            # The modular kernel would add host time, and in vLLM 0.26 a copy of the result. With
            # this dispatcher, the layer runs the shared experts itself.
            gate_up, down, options = self.plan.operands(layer)
            return ragtile.moe(
                x, gate_up, down, topk_ids, topk_weights, expert_map=layer.expert_map, **options
            )
        result: Tensor = self.moe_kernel.apply(
            hidden_states=x,
            w1=getattr(layer, f"w13_{self.plan.layout.data}"),
            w2=getattr(layer, f"w2_{self.plan.layout.data}"),
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
        return result


def check_interfaces() -> None:
    """An override that vLLM no longer calls would leave its own repacking in place."""
    for name, ours in vars(RagtileMethod).items():
        if inspect.isfunction(ours) and name not in ("prepare_weights", "make_kernel", "is_local"):
            theirs = list(inspect.signature(getattr(FusedMoEMethodBase, name)).parameters)
            if theirs != list(inspect.signature(ours).parameters):
                raise AttributeError(f"FusedMoEMethodBase.{name} takes {theirs}")
    for experts in (RagtileExperts, RagtileBatchedExperts):
        if inspect.isabstract(experts):
            raise AttributeError(f"its experts need {sorted(experts.__abstractmethods__)}")


def adopt(method: Any, plan: Plan) -> Any:
    take_over(method, RagtileMethod)
    method.plan = plan
    method.supports_pre_processed_weights = False  # they may be packed for another kernel
    method.experts_cls = RagtileExperts  # models look here before they use a kernel's extras
    if plan.layout.format == "fp8_128x128" and method.moe.intermediate_size_per_partition % 128:
        # vLLM would split the blocks to fit the shards. Have it deal out whole ones instead.
        method.moe.tp_shard_with_padding = True
        method.weight_scale_refine, method.moe_block_shape = None, [128, 128]
    return method
