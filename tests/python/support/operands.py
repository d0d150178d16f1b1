"""GEMM operands, and comparisons that cannot hide one bad row."""

import itertools

import ragtile
import torch

FP8 = torch.float8_e4m3fn


def offsets(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def blocks(size):
    return -(-size // 128)


def ones(sizes, n, k, device, spare=0):
    """Every output of group g is K * (g + 1)."""
    m, groups = sum(sizes) + spare, len(sizes)
    weights = torch.arange(1.0, groups + 1).view(-1, 1, 1).expand(groups, n, k).contiguous()
    a = ragtile.Quantized(torch.ones(m, k).to(FP8), torch.ones(m, blocks(k)), "fp8_1x128")
    b = ragtile.Quantized(weights.to(FP8), torch.ones(groups, blocks(n), blocks(k)), "fp8_128x128")
    return a.to(device), b.to(device), offsets(sizes, device)


def integers(sizes, n, k, device, spare=0):
    """Small integers with a different power-of-two scale for each block: every sum is exact."""
    m, groups = sum(sizes) + spare, len(sizes)

    def operand(shape, scale_shape, format):
        codes = torch.randint(-3, 4, shape, dtype=torch.int8, device=device).to(FP8)
        exponents = torch.randint(0, 4, scale_shape, device=device)
        return ragtile.Quantized(codes, (1 << exponents) / 4, format)

    a = operand((m, k), (m, blocks(k)), "fp8_1x128")
    b = operand((groups, n, k), (groups, blocks(n), blocks(k)), "fp8_128x128")
    return a, b, offsets(sizes, device)


def normal(sizes, n, k, device, spare=0):
    a = ragtile.quantize(torch.randn(sum(sizes) + spare, k, device=device), "fp8_1x128")
    b = ragtile.quantize(torch.randn(len(sizes), n, k, device=device), "fp8_128x128")
    return a, b, offsets(sizes, device)


def take_rows(a, rows):
    return ragtile.Quantized(a.data.view(torch.uint8)[rows].view(FP8), a.scales[rows], a.format)


def assert_rows_equal(actual, expected):
    assert actual.shape == expected.shape
    wrong = (actual != expected.to(actual)).any(-1).nonzero().flatten()
    assert len(wrong) == 0, f"{len(wrong)} wrong rows, starting with {wrong[:8].tolist()}"


def assert_rows_close(actual, expected, share=0.004):
    assert actual.shape == expected.shape
    errors = (actual.to(expected) - expected).norm(dim=-1)
    wrong = (~(errors <= share * expected.norm(dim=-1))).flatten().nonzero().flatten()
    assert len(wrong) == 0, f"{len(wrong)} wrong rows, starting with {wrong[:8].tolist()}"
