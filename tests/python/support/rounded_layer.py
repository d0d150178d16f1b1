"""A reference for the expert layer that rounds where the layer does, forward and backward.

One BF16 value that rounds the other way can change an FP8 code, and with it a row by several
percent. No float64 code can predict which way a device rounds. So each product and gating is
computed in float64, ragtile's own result must agree with that to BF16's precision, and the
reference then goes on from ragtile's result.
"""

import layers
import per_token
import ragtile
import reference
import torch
from operands import assert_rows_close, offsets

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
    if activation_format == "fp8_per_token":
        a, rows = per_token.quantized_rows(x), per_token.rounded_rows(x)
        values = per_token.rounded_weights(weights)
    elif activation_format or weights.format.startswith("fp8"):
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


def checked_activations(both, gating):
    """A layer whose two weights are identities, and whose activations are BF16, shows its own."""
    exact = layers.gated(both.double(), **gating)
    width, inner = both.shape[1], exact.shape[1]
    gate_up, down = (
        ragtile.quantize(torch.eye(width, columns, device=both.device)[None], "mxfp8")
        for columns in (width, inner)
    )
    ids = torch.zeros(len(both), 1, dtype=torch.int32, device=both.device)
    ours = ragtile.moe(both, gate_up, down, ids, ids + 1.0, **gating)[:, :inner]
    torch.testing.assert_close(ours.double(), exact, rtol=2**-8 + 1e-4, atol=1e-4)
    return ours


def transposed(weights):
    frozen = isinstance(weights, ragtile.Quantized)
    return (ragtile.dequantize(weights, torch.bfloat16) if frozen else weights).mT


def weight_gradient(dy, x, sizes):
    return torch.stack(
        [
            reference.rounded(dy[span].T, "fp8_1x128") @ reference.rounded(x[span], "fp8_128x128")
            for span in reference.spans(sizes)
        ]
    )


def bias_gradient(dy, sizes):
    return torch.stack([dy[span].double().sum(0) for span in reference.spans(sizes)])


class RoundedLayer:
    """It takes the arguments of `moe`. Its `result` is FP32, before the last rounding."""

    def __init__(
        self,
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
        self.hidden, self.gate_up, self.down, self.down_bias = hidden, gate_up, down, down_bias
        self.gating, self.shape = gating, topk_ids.shape
        ids, experts = topk_ids.flatten(), down.shape[0]
        (slots,) = ((ids >= 0) & (ids < experts)).nonzero(as_tuple=True)
        self.slots = slots[ids[slots].argsort(stable=True)]
        self.experts, self.tokens = ids[self.slots], self.slots // topk_ids.shape[1]
        self.sizes = self.experts.bincount(minlength=experts).tolist()
        self.weights = topk_weights.flatten()[self.slots, None].float()

        options = self.sizes, torch.bfloat16, activation_format
        self.both = checked_product(hidden[self.tokens], gate_up, gate_up_bias, *options)
        rows = checked_product(checked_activations(self.both, gating), down, down_bias, *options)
        self.result = self.combined(rows.float() * self.weights)

    def combined(self, rows):
        return torch.zeros_like(self.hidden, dtype=torch.float32).index_add(0, self.tokens, rows)

    def gradients(self, dy):
        """In float64, by the names of the arguments."""
        dy, sizes = dy[self.tokens], self.sizes
        outer = checked_product(dy, transposed(self.down), None, sizes, torch.bfloat16).double()
        both = self.both.double().requires_grad_()
        activations = layers.gated(both, **self.gating)
        d_both = torch.autograd.grad(activations, both, outer * self.weights)[0].bfloat16()
        activations = activations.detach()

        products = (outer * activations).sum(1)
        if self.down_bias is not None:
            products += (dy.double() * self.down_bias[self.experts].double()).sum(1)
        d_weights = products.new_zeros(self.shape.numel()).index_copy(0, self.slots, products)
        d_rows = checked_product(d_both, transposed(self.gate_up), None, sizes, self.hidden.dtype)
        gradients = {
            "hidden": self.combined(d_rows.float()),
            "topk_weights": d_weights.view(self.shape),
            "gate_up": weight_gradient(d_both, self.hidden[self.tokens].bfloat16(), sizes),
            "down": weight_gradient(dy.bfloat16(), (activations * self.weights).bfloat16(), sizes),
            "gate_up_bias": bias_gradient(d_both, sizes),
            "down_bias": bias_gradient(dy.double() * self.weights, sizes),
        }
        return {name: each.to(dy.device, torch.float64) for name, each in gradients.items()}


def rounded_moe(**arguments):
    return RoundedLayer(**arguments).result
