"""A program from `torch.export` gives the same result, and never a gradient that lacks our part."""

import pytest
import ragtile
import torch
from operands import offsets
from reference import raw


class Residual(torch.nn.Module):
    def __init__(self, kind, device):
        super().__init__()
        self.kind = kind
        self.grouped = ragtile.nn.GroupedLinear(2, 32, 32, device=device)
        self.gate_up = torch.nn.Parameter(torch.randn(2, 64, 32, device=device))
        self.dense = ragtile.nn.QuantizedLinear(
            ragtile.quantize(torch.randn(32, 32, device=device), "nvfp4")
        )
        self.register_buffer("offs", offsets([3, 5], device))
        self.register_buffer("ids", torch.arange(8, device=device)[:, None] % 2)
        self.grouped.cache_weights(kind == "cached")

    def forward(self, x):
        if self.kind == "linear":
            return x + self.dense(x)
        if self.kind == "moe":
            return x + ragtile.moe(x, self.gate_up, self.grouped.weight, self.ids, x[:, :1])
        return x + self.grouped(x, self.offs)


@pytest.mark.parametrize("traced_with_gradients", [False, True])
@pytest.mark.parametrize("kind", ["linear", "grouped_linear", "cached", "moe"])
def test_a_backward_pass_raises(device, kind, traced_with_gradients):
    model, x = Residual(kind, device), torch.randn(8, 32, device=device)
    model.grouped.requires_grad_(traced_with_gradients)
    model.gate_up.requires_grad_(traced_with_gradients)
    program = torch.export.export(model, (x.clone().requires_grad_(traced_with_gradients),))
    y = program.module()(x.requires_grad_())
    assert raw(y.detach()) == raw(model(x).detach())
    with pytest.raises(RuntimeError, match=r"torch\.export has no gradient"):
        y.sum().backward()
