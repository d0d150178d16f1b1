"""Takes over what surrounds the routed experts: the router before them, and the shared expert."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

import ragtile
from ragtile.integrations._engines import BF16, CannotServeError, take_over
from ragtile.integrations._routing import routing_options
from ragtile.integrations.vllm._linear import RagtileLinearMethod, weight_of
from ragtile.integrations.vllm._operators import OPERATORS

_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
# Their `forward` is down(silu(gate) * up), times the sigmoid of `expert_gate` if they have one.
_PLAIN_MLPS = ("DeepseekV2MLP", "Glm4MoeMLP", "Qwen2MoeMLP", "Qwen3MoeMLP")
_NEVER_PADDED = 2  # vLLM captures a graph for each batch up to this size

Routing = tuple[Tensor, Tensor]


class _Router(base_router.BaseRouter):  # type: ignore[misc]
    """Accepts a routing in place of logits. vLLM then captures, balances and replays it as ever."""

    def _compute_routing(self, hidden: Tensor, logits: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(logits, Tensor):
            return super()._compute_routing(hidden, logits, *args, **kwargs)
        weights, ids = logits
        if getattr(self, "masks_padding", False) and len(ids) > _NEVER_PADDED:
            padding = base_router.get_moe_padding_mask(len(ids))
            if padding is not None:  # so that those rows read no experts
                ids.masked_fill_(padding[:, None], -1)
        return weights, ids


class RagtileRunner(MoERunner):  # type: ignore[misc]
    """Goes before vLLM's runner. Its `run` methods are the bodies of the operators."""

    routing: dict[str, Any]  # for `route`
    rows_format: str  # in which the norm should leave the rows

    def forward(
        self, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs.get("shared_experts_input") is not None or len(args) > 1:
            return super().forward(hidden_states, router_logits, *args, **kwargs)
        name = self._encode_layer_name()
        if self.gate is None:
            result = OPERATORS.experts_by_logits(hidden_states, router_logits, name)
        else:
            result = OPERATORS.experts(hidden_states, self.gate.weight, self.gate.bias, name)
        return self._maybe_reduce_final_output(result, None)

    def run_by_logits(self, x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = self.router.select_experts(x, logits)
        scale = self.routed_scaling_factor
        return self._multiply(x, weights if scale == 1 else weights * scale, ids)

    def run(self, x: Tensor, gate: Tensor, bias: Tensor | None) -> Tensor:
        routing = ragtile.route(x, gate, **self._routing_options(bias))
        return self._multiply(x, *self.router.select_experts(x, routing))

    def run_with_norm(
        self, x: Tensor, norm: ragtile.Norm, gate: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weights, ids, rows, total = ragtile.norm_route(
            x, norm, gate, activation_format=self.rows_format, **self._routing_options(bias)
        )
        return self._multiply(rows, *self.router.select_experts(x, (weights, ids))), total

    def _routing_options(self, bias: Tensor | None) -> dict[str, Any]:
        choice_bias = getattr(self.router, "e_score_correction_bias", None)
        return self.routing | {"bias": bias, "choice_bias": choice_bias}

    def _multiply(self, rows: Any, weights: Tensor, ids: Tensor) -> Tensor:
        layer = self.routed_experts
        gate_up, down, options = layer.quant_method.plan.operands(layer)
        if (mlp := _shared_mlp(self)) is not None:
            options = options | {"shared": (weight_of(mlp.gate_up_proj), weight_of(mlp.down_proj))}
            if (gate := getattr(mlp, "expert_gate", None)) is not None:
                options["shared_weights"], _ = ragtile.route(
                    rows, gate.weight, 1, bias=gate.bias, scoring="sigmoid", renormalize=False
                )
        return ragtile.moe(
            rows, gate_up, down, ids, weights, expert_map=layer.expert_map, **options
        )


def _shared_mlp(runner: Any) -> Any:
    return runner._shared_experts and runner._shared_experts._layer


def _check_runner(runner: Any) -> None:
    config, layer = runner.moe_config, runner.routed_experts
    if (
        type(runner) is not MoERunner
        or runner.routed_input_transform
        or runner.routed_output_transform
    ):
        raise CannotServeError("its model runs the router and the shared experts in its own way")
    if layer.apply_router_weight_on_input:
        raise CannotServeError("its routing weights multiply the experts' input")
    if not layer.quant_method.is_local(layer) or runner.enable_dbo or config.pcp_size > 1:
        raise CannotServeError("its router and shared experts work with a dispatcher")
    if config.in_dtype != torch.bfloat16 or config.hidden_dim != config.hidden_dim_unpadded:
        raise CannotServeError("its router's input is not BF16, or is padded")
    if runner.gate is not None and (runner._fse_fuse_gate or not _is_plain_gate(runner.gate)):
        raise CannotServeError("its router is not a plain linear layer")


def _is_plain_gate(gate: Any) -> bool:
    return (
        type(gate).__name__ in ("ReplicatedLinear", "GateLinear")
        and type(gate.quant_method).__name__ == "UnquantizedLinearMethod"
        and not gate.skip_bias_add
    )


def _routing(runner: Any) -> dict[str, Any]:
    router = runner.router
    if type(router).__name__ not in _ROUTERS or any(
        getattr(router, extra, None) is not None for extra in ("_hash_indices_table", "bias_vl")
    ):
        raise CannotServeError(f"ragtile lacks the rule of its router, {type(router).__name__}")
    if getattr(router, "num_fused_shared_experts", 0):
        raise CannotServeError("its router also chooses the shared experts")
    return routing_options(
        runner.moe_config.num_logical_experts,
        router.top_k,
        router.scoring_func,
        router.renormalize,
        has_choice_bias=getattr(router, "e_score_correction_bias", None) is not None,
        groups=getattr(router, "num_expert_group", None),
        top_groups=getattr(router, "topk_group", None),
        scale=getattr(router, "routed_scaling_factor", 1.0) * runner.routed_scaling_factor,
    )


def _check_shared(mlp: Any, options: dict[str, Any]) -> None:
    """Otherwise vLLM keeps the router too, beside which it runs the shared expert on a stream."""
    gating = {key: value for key, value in options.items() if key != "activation_format" and value}
    gate = getattr(mlp, "expert_gate", None)
    if (
        type(mlp).__name__ not in _PLAIN_MLPS
        or type(mlp.act_fn).__name__ != "SiluAndMul"
        or gating != {"activation": "silu"}
        or (mlp.down_proj.reduce_results and mlp.down_proj.tp_size > 1)
        or (gate is not None and not _is_plain_gate(gate))
    ):
        raise CannotServeError(
            f"its shared expert, {type(mlp).__name__}, is unlike the routed ones"
        )
    for layer in (mlp.gate_up_proj, mlp.down_proj):
        if not isinstance(layer.quant_method, RagtileLinearMethod) or layer.bias is not None:
            raise CannotServeError("its shared expert has biases, or is not BF16 or block FP8")
    if type(weight_of(mlp.gate_up_proj)) is not type(weight_of(mlp.down_proj)):
        raise CannotServeError("its shared expert is quantized only in part")


def adopt_runner(runner: Any) -> bool:
    """Returns whether it has a shared expert, or raises before it changes anything."""
    _check_runner(runner)
    routing, mlp = _routing(runner), _shared_mlp(runner)
    options = runner.routed_experts.quant_method.plan.options
    rows_format = options["activation_format"]
    if mlp is not None:
        _check_shared(mlp, options)
        is_plain = isinstance(weight_of(mlp.down_proj), Tensor)
        if is_plain or getattr(mlp, "expert_gate", None) is not None:
            rows_format = BF16
    take_over(runner, RagtileRunner)
    take_over(runner.router, _Router)
    runner.routing, runner.rows_format = routing, rows_format
    return mlp is not None
