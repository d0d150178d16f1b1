"""Random expert layers, and the layer from its definition in float64."""

import ragtile
import torch
from torch.nn import functional

TOKEN_TENSORS = ("hidden", "topk_ids", "topk_weights")
WEIGHT_LAYOUTS = [
    {"format": "fp8_128x128"},
    {"format": "mxfp8"},
    {"format": "mxfp4"},
    {"format": "mxfp4", "scale_layout": "swizzled"},
    {"format": "nvfp4"},
    {"format": "nvfp4", "scale_layout": "swizzled", "nibble_order": "high_first"},
]
# The other weights that FP8 rows multiply, as arguments of `quantized_weight`.
FP8_ROW_LAYOUTS = [
    {"format": "fp8_1x128"},
    {"format": "per_channel"},
    {"format": "per_tensor"},
    {"format": "mxfp4"},
    {"format": "mxfp4", "scale_layout": "swizzled", "nibble_order": "high_first"},
]
FP8_ACTIVATIONS = {"activation_format": "fp8_1x128"}
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: functional.relu(x).square(),
}


def random_layer(tokens, experts, top_k, h, i, device, dtype=torch.bfloat16, biases=False):
    """Arguments for `moe`, with plain weights."""
    weights, ids = torch.rand(tokens, experts).topk(top_k)
    floats = {
        "hidden": torch.randn(tokens, h),
        "gate_up": torch.randn(experts, 2 * i, h) / h**0.5,
        "down": torch.randn(experts, h, i) / i**0.5,
    }
    if biases:
        floats["gate_up_bias"] = torch.randn(experts, 2 * i) / 2
        floats["down_bias"] = torch.randn(experts, h) / 2
    layer = {name: tensor.to(device, dtype) for name, tensor in floats.items()}
    return layer | {"topk_ids": ids.to(device), "topk_weights": weights.to(device)}


def quantized_weight(w, format, **options):
    """`quantize`, and also the two cases of fp8_1x128 that it does not make."""
    if format not in ("per_channel", "per_tensor"):
        return ragtile.quantize(w, format, **options)
    magnitudes = functional.pad(w.float().abs(), (0, 1), value=2**-20)  # K may be zero
    scales = magnitudes.amax(-1 if format == "per_channel" else (-2, -1), keepdim=True) / 448
    return ragtile.Quantized((w / scales).to(torch.float8_e4m3fn), scales, "fp8_1x128")


def quantized(layer, format="fp8_128x128", **options):
    names = ("gate_up", "down")
    return layer | {name: quantized_weight(layer[name], format, **options) for name in names}


def only_tokens(layer, tokens):
    return layer | {name: layer[name][tokens] for name in TOKEN_TENSORS}


def ungated(layer):
    """Keeps only the gate rows."""
    names = {"gate_up", "gate_up_bias"} & layer.keys()
    return layer | {name: layer[name].chunk(2, 1)[0].contiguous() for name in names}


def gated(both, activation="silu", clamp=None, up_offset=0, interleaved=False, gated=True):
    if not gated:
        return ACTIVATIONS[activation](both)
    gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    if clamp is not None:
        # A value at the limit keeps its gradient, on which PyTorch's releases differ.
        gate = torch.where(gate > clamp, clamp, gate)
        up = torch.where(up.abs() > clamp, clamp * up.sign(), up)
    return ACTIVATIONS[activation](gate) * (up + up_offset)


def exact_moe(
    hidden, gate_up, down, topk_ids, topk_weights, gate_up_bias=None, down_bias=None, **gating
):
    def linear(x, weights, bias, expert):
        return functional.linear(
            x, weights[expert], None if bias is None else bias[expert].double()
        )

    gate_up, down = (
        (ragtile.dequantize(w, torch.float32) if isinstance(w, ragtile.Quantized) else w).double()
        for w in (gate_up, down)
    )
    result = torch.zeros_like(hidden, dtype=torch.float64)
    for expert in range(len(down)):
        tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
        both = linear(hidden[tokens].double(), gate_up, gate_up_bias, expert)
        rows = linear(gated(both, **gating), down, down_bias, expert)
        result = result.index_add(0, tokens, rows * topk_weights[tokens, choices, None].double())
    return result


def with_gradients(function, layer, dy, **options):
    """The result, and the gradient of each float tensor, by name."""
    tensors = {n: t for n, t in layer.items() if isinstance(t, torch.Tensor)}
    leaves = {n: t.detach().requires_grad_() for n, t in tensors.items() if t.is_floating_point()}
    result = function(**layer | leaves, **options)
    gradients = torch.autograd.grad(result, list(leaves.values()), dy.to(result.dtype))
    return {"result": result.detach(), **dict(zip(leaves, gradients, strict=True))}
