"""A problem past a limit is refused before anything is allocated or computed."""

import pytest
import ragtile
import torch
from operands import FP8, blocks

GROUPS = 2**20 + 1


def repeated(*shape, dtype=torch.bfloat16):
    """Takes no memory, whatever its shape."""
    return torch.zeros((), dtype=dtype).expand(shape)


def repeated_fp8(groups, n, k):
    scales = repeated(groups, blocks(n), blocks(k), dtype=torch.float32)
    return ragtile.Quantized(repeated(groups, n, k, dtype=FP8), scales, "fp8_128x128")


def trainable(*shape):
    return repeated(*shape).requires_grad_()


@pytest.fixture(autouse=True)
def _no_allocations(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("a result was allocated")

    for name in ("empty", "empty_like", "empty_strided"):
        monkeypatch.setattr(torch, name, refuse)
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, refuse)


@pytest.mark.parametrize(
    ("m", "groups", "n", "k", "message"),
    [
        (1, GROUPS, 128, 128, f"weight has {GROUPS} groups; the limit is {2**20}"),
        (2**30 - 63, 2, 16, 16, "rows, less 32 for each group"),
        (2**29, 1, 2**12, 16, f"out has shape .* the limit is {2**40} elements"),
    ],
)
def test_grouped_linear(m, groups, n, k, message):
    offs = repeated(groups, dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        ragtile.grouped_linear(repeated(m, k), repeated(groups, n, k), offs)


@pytest.mark.parametrize("weights", [repeated, trainable, repeated_fp8])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "i", "message"),
    [
        (1, 1, GROUPS, 128, f"gate_up has {GROUPS} experts; the limit is {2**20}"),
        (2**28, 8, 2, 128, "its slots"),
        (2**27, 2, 2, 2**12, "its slots"),
    ],
)
def test_moe(weights, tokens, top_k, experts, i, message):
    gate_up, down = weights(experts, 2 * i, 128), weights(experts, 128, i)
    routing = repeated(tokens, top_k, dtype=torch.int32), repeated(tokens, top_k)
    with pytest.raises(ValueError, match=message):
        ragtile.moe(repeated(tokens, 128), gate_up, down, *routing)


def test_the_slots_of_a_backward_pass():
    routing = repeated(2**29, 2, dtype=torch.int32), repeated(2**29, 2)
    with pytest.raises(ValueError, match="rows, less 32 for each group"):
        ragtile.moe(repeated(2**29, 16), trainable(2, 32, 16), trainable(2, 16, 16), *routing)


def test_the_output_of_a_gemm():
    scales = repeated(2**21, 1, dtype=torch.float32)
    a = ragtile.Quantized(repeated(2**21, 16, dtype=FP8), scales, "fp8_1x128")
    with pytest.raises(ValueError, match=f"out has shape .* the limit is {2**40} elements"):
        ragtile.gemm(a, repeated_fp8(1, 2**20, 16))


def test_a_weight_cache():
    with pytest.raises(ValueError, match=f"weight has {GROUPS} groups"):
        ragtile.WeightCache(repeated(GROUPS, 128, 128))


@pytest.mark.parametrize(("m", "n", "k"), [(2**21, 2**20, 16), (2**31, 1, 16), (2**30, 1, 2**11)])
def test_linear(m, n, k):
    with pytest.raises(ValueError, match="the limit is"):
        ragtile.linear(repeated(2, m // 2, k, dtype=torch.float64), repeated_fp8(1, n, k)[0])


@pytest.mark.parametrize("join", [ragtile.cat, ragtile.stack])
def test_joining(join):
    with pytest.raises(ValueError, match=f"the result has shape .* the limit is {2**40} elements"):
        join([repeated_fp8(1, 2**20, 2**20)] * 2)
