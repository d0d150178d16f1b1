"""One layer of experts with adapters, against PEFT on transformers' own experts."""

import copy

import peft
import pytest
import torch
from lora import (
    adapter_weights,
    all_experts,
    error,
    lora_config,
    pair,
    routed_tokens,
    with_one_adapter,
)
from ragtile.integrations import transformers as integration
from ragtile.integrations._layers.gating import _find_gating
from torch.nn.utils import parametrize


def output_and_gradients(model, hidden, ids, weights):
    experts = all_experts(model)[0]
    inputs = [hidden.clone().requires_grad_(), weights.clone().requires_grad_()]
    output = experts(inputs[0], ids, inputs[1])
    dy = torch.arange(output.numel(), device=output.device).sin().view_as(output).to(output)
    return output, *torch.autograd.grad(output, [*inputs, *adapter_weights(experts).values()], dy)


@pytest.mark.parametrize(
    ("base", "kind", "changes"),
    [
        ("plain", "qwen3_moe", {"hidden_size": 100, "moe_intermediate_size": 52}),
        ("plain", "gpt_oss", {}),
        ("stored_fp8", "qwen3_moe", {}),
        ("fp8_128x128", "qwen3_moe", {"moe_intermediate_size": 192}),  # Gate and up are apart.
        ("mxfp8", "mixtral", {}),
        ("mxfp4", "gpt_oss", {}),
        ("nvfp4", "granitemoe", {}),
        ("nvfp4", "nemotron_h", {}),
    ],
)
def test_the_output_and_gradients_are_those_of_stock_peft(tmp_path, device, base, kind, changes):
    models = pair(tmp_path, device, base, kind, **changes)
    models = with_one_adapter(*models, r=3, target_modules=[])
    inputs = routed_tokens(device, changes.get("hidden_size", 128))
    ours, stock = (output_and_gradients(model, *inputs) for model in models)
    assert len(ours) == 7
    assert error(ours[0], stock[0]) < (0.02 if base.startswith(("mx", "nv")) else 0.07)
    for actual, expected in zip(ours[1:], stock[1:], strict=True):
        assert error(actual, expected) < 0.1
    for gradient_of_a in ours[3::2]:
        assert not gradient_of_a.unflatten(0, (4, -1))[2].any()  # the expert with no token
    for again, first in zip(output_and_gradients(models[0], *inputs), ours, strict=True):
        assert torch.equal(again, first)


@pytest.mark.parametrize("base", ["plain", "nvfp4"])
def test_a_new_adapter_changes_nothing(tmp_path, device, base):
    model, inputs = pair(tmp_path, device, base)[0], routed_tokens(device)
    with torch.no_grad():
        expected = all_experts(model)[0](*inputs)
    assert (
        error(all_experts(peft.get_peft_model(model, lora_config()))[0](*inputs), expected) < 4e-3
    )


def test_a_slot_with_no_expert_adds_nothing(tmp_path, device):
    model = with_one_adapter(*pair(tmp_path, device, "mxfp4", "gpt_oss"))[0]
    hidden, ids, weights = routed_tokens(device)
    expected = output_and_gradients(model, hidden, ids[:, :1], weights[:, :1])
    ids[::2, 1], ids[1::2, 1], weights[:, 1] = -1, 4, torch.nan
    output, dx, dweights, *others = output_and_gradients(model, hidden, ids, weights)
    assert not dweights[:, 1].any()
    for actual, wanted in zip((output, dx, dweights[:, :1], *others), expected, strict=True):
        assert error(actual, wanted) < 4e-3


@pytest.mark.parametrize("stack", ["gate_up_proj", "down_proj"])
@torch.no_grad()
def test_an_adapter_of_a_hundredth_of_the_weight_is_as_exact_as_in_bf16(tmp_path, device, stack):
    models = pair(tmp_path, device, "plain")
    ours, stock = with_one_adapter(*models, target_modules=[], target_parameters=[stack])
    wrapper = all_experts(stock)[0]
    share = wrapper.get_delta_weight("default").norm() / wrapper.get_param().norm()
    for model in (ours, stock):
        all_experts(model)[0].lora_B["default"].weight.mul_(0.01 / share)
    hidden, ids, weights = routed_tokens(device)

    def effect(model, dtype):
        inputs = hidden.to(dtype), ids, weights.to(dtype)
        with model.disable_adapter():
            without = all_experts(model)[0](*inputs)
        return all_experts(model)[0](*inputs).double() - without.double()

    exact = effect(copy.deepcopy(stock).double(), torch.float64)
    errors = [error(effect(model, torch.bfloat16), exact) for model in (ours, stock)]
    print(f"The adapter's effect is {errors[0]:.0%} off on ragtile, and {errors[1]:.0%} in BF16")
    assert errors[0] <= errors[1]


def test_a_pass_neither_probes_the_gating_nor_makes_a_class(tmp_path):
    ours, inputs = pair(tmp_path, "cpu", "plain")[0], routed_tokens("cpu")
    experts = all_experts(ours)[0]
    integration.cache_weights(ours, enabled=False)
    experts(*inputs)
    probes = _find_gating.cache_info()
    for _ in range(3):  # as other libraries attach LoRA
        parametrize.register_parametrization(experts, "down_proj", torch.nn.Identity())
        experts(*inputs)
        parametrize.remove_parametrizations(experts, "down_proj", leave_parametrized=False)
    assert _find_gating.cache_info().misses == probes.misses

    kinds = []
    experts.register_forward_pre_hook(lambda module, _: kinds.append(type(module)))
    all_experts(peft.get_peft_model(ours, lora_config()))[0](*inputs)
    assert kinds == [type(experts)]
    assert _find_gating.cache_info().currsize == probes.currsize


@pytest.mark.gpu
@pytest.mark.parametrize("base", ["plain", "fp8_128x128", "nvfp4"])
def test_a_step_does_not_wait_for_the_gpu(tmp_path, base):
    model, inputs = with_one_adapter(*pair(tmp_path, "cuda", base))[0], routed_tokens("cuda")
    expected = output_and_gradients(model, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = output_and_gradients(model, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, actual, expected))
