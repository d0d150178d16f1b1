"""Eager calls skip PyTorch's dispatcher, but only where it would change nothing."""

import pytest
import ragtile
import torch
from layers import quantized, random_layer
from operands import offsets
from reference import raw
from torch.overrides import TorchFunctionMode


def negated_view(tensor):
    """The same values, with the opposite ones in memory."""
    return torch._neg_view(-tensor)


@pytest.fixture
def layer(device):
    return quantized(random_layer(9, 3, 2, 40, 24, device, biases=True))


def test_the_profiler_sees_the_operator(layer):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = ragtile.moe(**layer)
    assert "ragtile::moe" in {event.name for event in profile.events()}
    assert raw(result) == raw(ragtile.moe(**layer))


def test_a_function_mode_sees_the_operator(layer):
    seen = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **options or {})

    with Recorder():
        ragtile.moe(**layer)
    assert torch.ops.ragtile.moe.default in seen


@pytest.mark.parametrize("name", ["hidden", "topk_ids", "topk_weights", "down_bias"])
def test_moe_resolves_the_negative_bit(layer, name):
    result = ragtile.moe(**layer | {name: negated_view(layer[name])})
    assert raw(result) == raw(ragtile.moe(**layer))


def test_a_refreshed_cache_resolves_the_negative_bit(device):
    x, weight = torch.randn(5, 40, device=device), torch.randn(2, 24, 40, device=device)
    cache, offs = ragtile.WeightCache(negated_view(weight)), offsets([2, 3], device)
    cache.refresh()
    assert raw(ragtile.grouped_linear(x, cache, offs)) == raw(
        ragtile.grouped_linear(x, weight, offs)
    )


def test_a_gradient_of_zeros_that_has_no_memory(device):
    weight = torch.randn(2, 24, 40, device=device, requires_grad=True)
    y = ragtile.grouped_linear(torch.randn(5, 40, device=device), weight, offsets([2, 3], device))
    y.sgn().sum().backward()
    assert (weight.grad == 0).all()
