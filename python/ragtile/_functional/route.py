"""`route` and `norm_route`: a router's product, scores and choice."""

from numbers import Integral, Real

import torch
from torch import Tensor

from ragtile._functional.experts import wants_gradients
from ragtile._functional.gradients import unflattened
from ragtile._functional.norm import as_matrix, checked_norm, sum_of
from ragtile._native import MAX_ROUTER_EXPERTS
from ragtile._ops import dense as operators
from ragtile._ops.dense import Norm, Scoring
from ragtile._tensor.checks import (
    FLOATS,
    check_activation_format,
    check_choice,
    check_flag,
    check_input,
    check_tensor,
)
from ragtile._tensor.formats import FP8_1X128
from ragtile._tensor.quantized import Quantized

_LEAST_SCALE = torch.finfo(torch.float32).tiny


def _checked_count(name: str, value: object) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if not 0 < int(value) <= MAX_ROUTER_EXPERTS:
        raise ValueError(f"{name} is {value}; it must be from 1 to {MAX_ROUTER_EXPERTS}")
    return int(value)


def _checked_scoring(
    bias: Tensor | None,
    scoring: str,
    renormalize: bool,
    choice_bias: Tensor | None,
    groups: int,
    top_groups: int,
    scale: float,
) -> Scoring:
    if bias is not None:
        check_tensor("bias", bias, FLOATS)
    if choice_bias is not None:
        check_tensor("choice_bias", choice_bias, FLOATS)
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    check_flag("renormalize", renormalize)
    if not isinstance(scale, (float, Real)) or abs(scale) < _LEAST_SCALE:
        raise ValueError(f"scale is {scale!r}; it must be a number other than zero")
    counts = _checked_count("groups", groups), _checked_count("top_groups", top_groups)
    steering = None if choice_bias is None else choice_bias.detach()
    return Scoring(bias, scoring == "sigmoid", renormalize, steering, *counts, float(scale))


def _check_rows(name: str, rows: Tensor, weight: Tensor) -> None:
    check_tensor("weight", weight, FLOATS)
    if rows.dim() == 0:
        raise ValueError(f"{name} has shape []; it must be [..., H]")


def _differentiable_weights(rows: Tensor, weight: Tensor, ids: Tensor, scoring: Scoring) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        bias = None if scoring.bias is None else scoring.bias.float()
        logits = torch.nn.functional.linear(rows.float(), weight.float(), bias)
    scores = (logits.sigmoid() if scoring.is_sigmoid else logits.softmax(-1)).gather(-1, ids.long())
    if scoring.renormalize:
        scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
    return scores * scoring.scale


def route(
    hidden: Tensor,
    weight: Tensor,
    top_k: int,
    *,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    choice_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts. Returns FP32 `weights` and int32 `ids`, both `[..., top_k]`.

    The best comes first, and ties go to the lower id. The weights are differentiable.

    Args:
        hidden: `[..., H]`.
        weight: `[E, H]`, with up to 1,024 experts. The logits are `hidden @ weight.T`, in FP32.
        top_k: how many experts each token gets.
        bias: `[E]`, added to the logits.
        scoring: `softmax` over all the experts, or `sigmoid`.
        renormalize: divide the chosen scores by their sum.
        choice_bias: `[E]`, added to the scores for the choice, but not for the weights.
        groups: the experts form this many equal ranges, up to 32.
        top_groups: only the experts of this many groups can be chosen. A group counts as the sum
            of its two best.
        scale: multiplies the weights.
    """
    check_tensor("hidden", hidden, FLOATS)
    _check_rows("hidden", hidden, weight)
    options = _checked_scoring(bias, scoring, renormalize, choice_bias, groups, top_groups, scale)
    rows, count = as_matrix(hidden), _checked_count("top_k", top_k)
    if wants_gradients(hidden, weight) or (bias is not None and wants_gradients(bias)):
        constants = options._replace(bias=None if bias is None else bias.detach())
        weights, ids = operators.route(rows.detach(), weight.detach(), count, constants)
        carrier = _differentiable_weights(rows, weight, ids, options)
        weights = weights + (carrier - carrier.detach())  # The values keep the bits of inference.
    else:
        weights, ids = operators.route(rows, weight, count, options)
    if rows is hidden:
        return weights, ids
    shape = *hidden.shape[:-1], count
    return unflattened(weights, shape), unflattened(ids, shape)


def norm_route(
    x: Tensor,
    norm: Norm,
    weight: Tensor,
    top_k: int,
    *,
    activation_format: str | None = None,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    choice_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor | Quantized, Tensor]:
    """`route` after a norm, with no gradients. Returns `weights, ids, normalized, sum`.

    With `activation_format="fp8_1x128"` the normalized rows are quantized, as `moe` takes them
    for block FP8 weights. The router itself reads them in BF16. The options are those of `route`.
    """
    norm = checked_norm(x, norm)
    _check_rows("x", x, weight)
    options = _checked_scoring(bias, scoring, renormalize, choice_bias, groups, top_groups, scale)
    count = _checked_count("top_k", top_k)
    check_input("weight", weight, FLOATS)
    if bias is not None:
        check_input("bias", bias, FLOATS)
    check_activation_format(activation_format)
    quantizes = activation_format == FP8_1X128
    *results, total = operators.norm_route(as_matrix(x), norm, weight, count, options, quantizes)
    weights, ids, rows, scales = (
        unflattened(t, (*x.shape[:-1], t.shape[1])) if t.dim() == 2 else t for t in results
    )
    normalized = Quantized(rows, scales, FP8_1X128) if quantizes else rows
    return weights, ids, normalized, sum_of(x, norm, total)
