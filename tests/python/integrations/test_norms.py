"""The RMSNorms of a model from `from_pretrained` run as one operator, and behave as they did."""

import copy

import pytest
import torch
from operands import assert_rows_close
from ragtile.integrations.transformers import from_pretrained
from tiny_models import tiny_model
from torch.nn.functional import rms_norm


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


def test_the_class_chooses_the_type_of_a_mixed_result(tmp_path, monkeypatch):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path)

    def in_the_weight_s_type(norm, hidden):  # as Idefics' does
        normalized = rms_norm(hidden.float(), hidden.shape[-1:], None, norm.variance_epsilon)
        return norm.weight * normalized.to(norm.weight.dtype)

    monkeypatch.setattr(type(model.model.norm), "forward", in_the_weight_s_type)
    norm = from_pretrained(tmp_path, format="mxfp4", dtype=torch.bfloat16).model.norm
    assert norm(torch.randn(2, len(norm.weight), device=norm.weight.device)).dtype == torch.bfloat16


def test_each_width_is_judged_by_itself(tmp_path, monkeypatch):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    head = len(model.model.layers[0].self_attn.q_norm.weight)

    def head_by_head(norm, hidden):
        heads = hidden.unflatten(-1, (-1, head))
        return norm.weight * rms_norm(heads, [head], None, norm.variance_epsilon).flatten(-2)

    monkeypatch.setattr(type(model.model.norm), "forward", head_by_head)
    norm = from_pretrained(tmp_path, format="mxfp4", dtype=torch.bfloat16).model.norm
    hidden = torch.arange(len(norm.weight)).to(norm.weight)
    assert len(hidden) > head
    assert norm(hidden).equal(head_by_head(norm, hidden))


def test_a_fused_norm_can_be_traced(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    norm = from_pretrained(tmp_path, format="mxfp4", dtype=torch.float32).model.norm
    hidden = torch.randn(2, len(norm.weight)).to(norm.weight)
    torch.testing.assert_close(torch.fx.symbolic_trace(norm)(hidden), norm(hidden))


@pytest.mark.parametrize("name", ["model.norm", "model.layers.0.mlp.gate"])
def test_a_norm_or_router_that_cannot_run_on_a_sample_stays(tmp_path, monkeypatch, name):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path)

    def needs_other_hardware(module, hidden):
        raise AssertionError("its own code ran")

    monkeypatch.setattr(type(model.get_submodule(name)), "forward", needs_other_hardware)
    module = from_pretrained(tmp_path, format="mxfp4", dtype=torch.bfloat16).get_submodule(name)
    with pytest.raises(AssertionError, match="its own code ran"):
        module(torch.ones(2, model.config.hidden_size).to(module.weight))
