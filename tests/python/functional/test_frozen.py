"""Gradients through `Quantized` weights in `linear` and `grouped_linear`."""

import pytest
import ragtile
import reference
import torch
from layers import FP8_ROW_LAYOUTS, WEIGHT_LAYOUTS, quantized_weight
from operands import assert_rows_close, offsets
from ragtile._ops.operand import from_quantized
from ragtile._ops.training import requantize_transposed
from reference import raw
from torch.utils.flop_counter import FlopCounterMode

LAYOUTS = WEIGHT_LAYOUTS + FP8_ROW_LAYOUTS[:3]
SIZES = [130, 0, 1, 40]


def input_gradient(dy, values):
    return reference.rounded(dy, "fp8_1x128") @ reference.rounded(values, "fp8_128x128")


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 256, 384), (2, 131, 201)])
def test_the_transposed_copy_is_that_of_the_decoded_weight(device, layout, shape):
    weight = quantized_weight(torch.randn(shape, device=device), **layout)
    data, scales = requantize_transposed(from_quantized(weight))
    expected = ragtile.quantize(ragtile.dequantize(weight, torch.bfloat16).mT, "fp8_128x128")
    assert (raw(data), raw(scales)) == (raw(expected.data), raw(expected.scales))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_linear(device, layout):
    weight = quantized_weight(torch.randn(136, 201, device=device), **layout)
    x = torch.randn(3, 50, 201, device=device, requires_grad=True)
    bias = torch.randn(136, device=device, requires_grad=True)
    y, dy = ragtile.linear(x, weight, bias), torch.randn(150, 136, device=device)
    assert raw(y.detach()) == raw(ragtile.linear(x.detach(), weight, bias.detach()))
    y.backward(dy.view_as(y))
    expected = input_gradient(dy, ragtile.dequantize(weight, torch.bfloat16))
    assert_rows_close(x.grad.flatten(0, 1), expected)
    assert_rows_close(bias.grad, dy.double().sum(0))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_grouped_linear(device, layout):
    weight = quantized_weight(torch.randn(len(SIZES), 136, 201, device=device), **layout)
    x = torch.randn(sum(SIZES) + 5, 201, device=device, requires_grad=True)
    bias = torch.randn(len(SIZES), 136, device=device, requires_grad=True)
    dy = torch.randn(len(x), 136, device=device)
    ragtile.grouped_linear(x, weight, offsets(SIZES, device), bias=bias).backward(dy)
    values = ragtile.dequantize(weight, torch.bfloat16)
    for group, span in enumerate(reference.spans(SIZES)):
        assert_rows_close(x.grad[span], input_gradient(dy[span], values[group]))
        assert_rows_close(bias.grad[group], dy[span].double().sum(0))
    assert not x.grad[sum(SIZES) :].any()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_no_second_copy_waits_for_the_backward_pass(device, layout):
    stack = quantized_weight(torch.randn(2, 256, 256, device=device), **layout)
    x, offs = torch.randn(8, 256, device=device, requires_grad=True), offsets([3, 5], device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ragtile.grouped_linear(x, stack, offs)
        ragtile.linear(x, stack[1])
    given = (stack.data, stack.scales, stack.global_scale, offs)
    own = {tensor.untyped_storage().data_ptr() for tensor in given if tensor is not None}
    assert {tensor.untyped_storage().data_ptr() for tensor in saved if tensor.numel()} <= own


def test_flops_are_counted(device):
    stack = ragtile.quantize(torch.randn(2, 48, 64, device=device), "nvfp4")
    x = torch.randn(10, 64, device=device, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        ragtile.linear(x, stack[0]).sum().backward()
        ragtile.grouped_linear(x, stack, offsets([4, 6], device)).sum().backward()
    assert counter.get_total_flops() == 4 * 2 * 10 * 48 * 64
