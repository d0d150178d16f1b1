"""What the compiled graph sees of a dense layer or an expert layer, with and without its norm.

`_fusion` turns the first kind into the second. A norm returns the sum of its input and its
residual, or an empty tensor if it has none, since an operator may not return its input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import envs
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.utils.torch_utils import direct_register_custom_op

import ragtile
from ragtile.integrations._dense import dense_weight

# Above this many rows, cuBLAS multiplies BF16 weights, except in batch-invariant mode.
MOST_BF16_ROWS = 64

LayerName = moe_runner._layer_name_type
_LIBRARY = torch.library.Library("ragtile_vllm", "FRAGMENT")
OPERATORS = torch.ops.ragtile_vllm


def _suits_cublas(x: Tensor, scales: Tensor | None) -> bool:
    many = x.shape[:-1].numel() > MOST_BF16_ROWS
    return many and scales is None and not envs.VLLM_BATCH_INVARIANT


def _runner(name: Any) -> Any:
    return moe_runner.get_layer_from_name(moe_runner._resolve_layer_name(name))


def _linear(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    if _suits_cublas(x, scales):
        return functional.linear(x, weight, bias)
    return ragtile.linear(x, dense_weight(weight, scales), bias)


def _norm_linear(
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor,
    eps: float,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if _suits_cublas(x, scales):
        total = x if residual is None else x + residual
        normalized = functional.rms_norm(total, gain.shape, gain, eps).to(x.dtype)
        result = functional.linear(normalized, weight, bias)
    else:
        norm = ragtile.Norm(gain, eps, residual)
        result, total = ragtile.norm_linear(x, norm, dense_weight(weight, scales), bias)
    return result, x.new_empty(0) if residual is None else total


def _experts_by_logits(x: Tensor, logits: Tensor, name: LayerName) -> Tensor:  # type: ignore[valid-type]
    result: Tensor = _runner(name).run_by_logits(x, logits)
    return result


def _experts(x: Tensor, gate: Tensor, bias: Tensor | None, name: LayerName) -> Tensor:  # type: ignore[valid-type]
    result: Tensor = _runner(name).run(x, gate, bias)
    return result


def _norm_experts(
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor,
    eps: float,
    gate: Tensor,
    bias: Tensor | None,
    name: LayerName,  # type: ignore[valid-type]
) -> tuple[Tensor, Tensor]:
    result, total = _runner(name).run_with_norm(x, ragtile.Norm(gain, eps, residual), gate, bias)
    return result, x.new_empty(0) if residual is None else total


def _fake_linear(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _fake_experts(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _with_norm(fake: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def both(x: Tensor, residual: Tensor | None, gain: Tensor, eps: float, *others: Any) -> Any:
        return fake(x, *others), x.new_empty(0 if residual is None else x.shape)

    return both


def register_operators() -> None:
    for function, fake in {
        _linear: _fake_linear,
        _norm_linear: _with_norm(_fake_linear),
        _experts_by_logits: _fake_experts,
        _experts: _fake_experts,
        _norm_experts: _with_norm(_fake_experts),
    }.items():
        name = function.__name__.removeprefix("_")
        direct_register_custom_op(name, function, fake_impl=fake, target_lib=_LIBRARY)
