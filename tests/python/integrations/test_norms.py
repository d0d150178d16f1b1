"""The RMSNorms of a model from `from_pretrained` run as one operator, and behave as they did."""

import copy

import pytest
import torch
from operands import assert_rows_close
from ragtile.integrations.transformers import from_pretrained
from tiny_models import tiny_model


def operators_of(norm, hidden):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        norm(hidden)
    return [event.name for event in profile.events() if event.cpu_parent is None]


# Gemma's weight is offset by one, and gpt-oss multiplies by its weight before it rounds.
@pytest.mark.parametrize(
    ("kind", "is_fused"),
    [("qwen3_moe", True), ("granitemoe", True), ("gemma2", False), ("gpt_oss", False)],
)
def test_a_norm_is_fused_only_if_its_results_stay(tmp_path, device, kind, is_fused):
    tiny_model(kind).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, format="mxfp4", device_map=device, dtype=torch.bfloat16)
    norm = model.model.norm
    norm.weight.data.normal_()
    stock = copy.deepcopy(model).dequantize().model.norm
    hidden = torch.randn(2, 5, len(norm.weight)).to(device, torch.bfloat16).requires_grad_()
    assert ("aten::rms_norm" in operators_of(norm, hidden)) == is_fused
    assert "aten::rms_norm" not in operators_of(stock, hidden)

    dy = torch.randn_like(hidden)
    found, expected = (each(hidden) for each in (norm, stock))
    assert (found != expected).float().mean() < 0.01
    gradients = (torch.autograd.grad(y, hidden, dy)[0].double() for y in (found, expected))
    assert_rows_close(*gradients)
