"""A reference for the expert layer that rounds where the layer does, forward and backward.

One BF16 value that rounds the other way can change an FP8 code, and with it a row by several
percent. No float64 code can predict which way a device rounds. So each product and gating is
computed in float64, ragtile's own result must agree with that to BF16's precision, and the
reference then goes on from ragtile's result.
"""

import layers
import ragtile
import reference
import torch
from operands import assert_rows_close, offsets
from ragtile._moe.gating import checked_gating
from ragtile._ops.rows import apply_gating, gate_gradient

# The error of a row against this reference, as a share of its norm. BF16 alone may take 0.39%.
TOLERANCE = 0.005


def checked_product(x, weights, bias, sizes, dtype, activation_format=None):
    if not isinstance(weights, ragtile.Quantized):
        values = [
            reference.rounded(matrix, "fp8_128x128") if size else None
            for matrix, size in zip(weights, sizes, strict=True)
        ]
        weights = ragtile.quantize(weights, "fp8_128x128")
    else:
        values = ragtile.dequantize(weights, torch.float32).cpu()
    if activation_format or weights.format.startswith("fp8"):
        a, rows = ragtile.quantize(x, "fp8_1x128"), reference.rounded(x, "fp8_1x128")
    else:
        a, rows = x.bfloat16(), x.bfloat16().cpu().double()
    exact = rows.new_zeros(len(rows), weights.shape[1])
    for group, span in enumerate(reference.spans(sizes)):
        if sizes[group]:
            exact[span] = rows[span] @ values[group].double().T
            exact[span] += 0 if bias is None else bias[group].cpu().double()

    ours = ragtile.grouped_gemm(a, weights, offsets(sizes, x.device), bias=bias, out_dtype=dtype)
    if exact.shape[1] >= 64:
        assert_rows_close(ours, exact)
    else:  # a short row can cancel to nearly nothing
        assert_rows_close(ours.flatten(), exact.flatten())
    return ours


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights, bias, sizes, activation_format):
        ctx.arguments = x, weights, bias, sizes
        return checked_product(x, weights, bias, sizes, torch.bfloat16, activation_format)

    @staticmethod
    def backward(ctx, dy):
        x, weights, bias, sizes = ctx.arguments
        dx = checked_product(dy, weights.mT, None, sizes, x.dtype)
        _, _, dweights = reference.linear_products(x, weights, dy, sizes)
        dbias = torch.stack([dy[span].double().sum(0) for span in reference.spans(sizes)])
        return dx, dweights.to(weights), None if bias is None else dbias.to(bias), None, None


def checked_elements(ours, exact):
    torch.testing.assert_close(ours.double(), exact, rtol=2**-8 + 1e-4, atol=1e-4)
    return ours


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, both, gating):
        defaults = {"activation": "silu", "clamp": None, "up_offset": 0, "interleaved": False}
        ctx.both, ctx.gating, ctx.fields = both, gating, checked_gating(**defaults | gating)
        exact = layers.gated(both.double(), **gating)
        return checked_elements(apply_gating(both, *ctx.fields), exact)

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            both = ctx.both.detach().double().requires_grad_()
            (exact,) = torch.autograd.grad(layers.gated(both, **ctx.gating), both, dy.double())
        return checked_elements(gate_gradient(ctx.both, dy, *ctx.fields), exact), None


def rounded_moe(
    hidden,
    gate_up,
    down,
    topk_ids,
    topk_weights,
    gate_up_bias=None,
    down_bias=None,
    activation_format=None,
    **gating,
):
    """The result is FP32, before its last rounding."""
    ids, experts = topk_ids.flatten(), down.shape[0]
    (slots,) = ((ids >= 0) & (ids < experts)).nonzero(as_tuple=True)
    slots = slots[ids[slots].argsort(stable=True)]
    sizes = ids[slots].bincount(minlength=experts).tolist()
    tokens = slots // topk_ids.shape[1]

    rows = hidden.float()[tokens].to(hidden.dtype)  # so that a token's gradients add up in FP32
    rows = Linear.apply(rows, gate_up, gate_up_bias, sizes, activation_format)
    rows = Linear.apply(Gate.apply(rows, gating), down, down_bias, sizes, activation_format)
    rows = rows.float() * topk_weights.flatten()[slots, None].float()
    return torch.zeros_like(hidden, dtype=torch.float32).index_add(0, tokens, rows)
