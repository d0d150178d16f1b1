"""Routers and shared experts on ragtile, beside the same layer as vLLM runs it."""

from unittest import mock

import pytest
import ragtile
import torch
from expert_layers import EXPERTS, HIDDEN, NAME, build_runner, deliver, random_weights
from ragtile.integrations.vllm._model import process_weights
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP

pytestmark = pytest.mark.usefixtures("one_rank")

TOKENS = 33


@pytest.fixture(autouse=True)
def _in_bf16():
    config = VllmConfig()
    config.compilation_config.custom_ops = ["none"]
    torch.set_default_dtype(torch.bfloat16)
    with set_current_vllm_config(config), torch.no_grad():
        yield
    torch.set_default_dtype(torch.float32)


def _random(module):
    for parameter in module.parameters():
        parameter.normal_(0, 0.08)
    return module


def _gate(outputs=EXPERTS, **options):
    return _random(ReplicatedLinear(HIDDEN, outputs, **options))


def _shared(kind=Qwen3MoeMLP, **options):
    return _random(kind(HIDDEN, 64, "silu", reduce_results=False, **options))


def _grouped():
    return {
        "top_k": 1,
        "use_grouped_topk": True,
        "num_expert_group": 2,
        "topk_group": 1,
        "scoring_func": "sigmoid",
        "renormalize": False,
        "e_score_correction_bias": torch.randn(EXPERTS, dtype=torch.float32) / 4,
        "routed_scaling_factor": 2.5,
    }


def _loaded(make_options, plug_in=True):
    """Without `plug_in`, only the routed experts are ragtile's."""
    torch.manual_seed(0)
    runner = build_runner(None, **{"gate": _gate()} | make_options())
    deliver(runner.routed_experts, random_weights("bf16"))
    model = torch.nn.ModuleDict({"experts": runner})

    def repack(model, *_):
        for module in model.modules():
            if hasattr(module, "quant_method"):
                module.quant_method.process_weights_after_loading(module)

    if plug_in:
        process_weights(repack, model, None, torch.device("cpu"))
    else:
        repack(model)
    return runner


def _call(runner, x, **context):
    layers = {NAME: runner}
    with override_forward_context(ForwardContext(layers, None, {}, **context)):
        return runner(hidden_states=x.clone(), router_logits=x).float()


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"renormalize": False},
        _grouped,
        lambda: (
            _grouped() | {"routed_scale_mode": RoutedScaleMode.OUTPUT, "shared_experts": _shared()}
        ),
        lambda: {"shared_experts": _shared(expert_gate=_gate(1, bias=False))},
    ],
    ids=["softmax", "not renormalized", "grouped", "scaled beside a shared one", "gated shared"],
)
def test_the_result_is_vllms(options):
    ours, stock = _loaded(options), _loaded(options, plug_in=False)
    x = torch.randn(TOKENS, HIDDEN)
    with mock.patch("ragtile.route", wraps=ragtile.route) as route:
        result = _call(ours, x)
    expected = _call(stock, x)
    close = (result - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)
    assert route.called
    assert close.sum() >= TOKENS - 1  # vLLM rounds its logits, which may change a choice


def test_vllm_still_captures_and_balances_the_ids():
    runner, captured = _loaded(dict), []
    runner.router.set_capture_fn(captured.append)
    x = torch.randn(TOKENS, HIDDEN)
    with (
        mock.patch.object(runner.router, "_apply_eplb_mapping", lambda ids: EXPERTS - 1 - ids),
        mock.patch("ragtile.moe", wraps=ragtile.moe) as moe,
    ):
        _call(runner, x)
    logits = x.float() @ runner.gate.weight.float().T + runner.gate.bias
    assert torch.equal(captured[0].sort().values, logits.topk(2).indices.sort().values.int())
    assert torch.equal(moe.call_args.args[3], EXPERTS - 1 - captured[0])


def test_rows_that_pad_a_captured_batch_reach_no_expert():
    runner, x = _loaded(dict), torch.randn(8, HIDDEN)
    result = _call(runner, x, is_padding=torch.arange(8) >= 5)
    assert torch.equal(result[:5], _call(runner, x)[:5])
    assert not result[5:].any()


class _OtherMLP(Qwen3MoeMLP):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {"custom_routing_function": print}, "rule of its router, CustomRoutingRouter"),
        (lambda: _grouped() | {"e_score_correction_bias": None}, "ranks groups of experts in"),
        (lambda: {"shared_experts": _shared(_OtherMLP)}, "its shared expert, _OtherMLP, is unlike"),
        (lambda: {"shared_experts": _shared(), "swiglu_limit": 3.0}, "is unlike the routed ones"),
        (lambda: {"routed_output_transform": torch.nn.Identity()}, "in its own way"),
    ],
)
def test_other_routers_stay_with_vllm(log, options, reason):
    assert not hasattr(_loaded(options), "routing")
    (warning,) = (line for line in log if "leaves" in line)
    assert warning.startswith("ragtile leaves the router of experts, and later layers like it")
    assert reason in warning


@pytest.mark.parametrize("invariant", "01")
def test_cublas_takes_many_bf16_rows_unless_bits_must_not_change(monkeypatch, invariant):
    monkeypatch.setattr("ragtile.integrations.vllm._operators.MOST_BF16_ROWS", 4)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    x, residual, weight = torch.randn(3, 8, HIDDEN)
    gain = torch.rand(HIDDEN)
    with mock.patch("ragtile.norm_linear", wraps=ragtile.norm_linear) as ours:
        result, total = torch.ops.ragtile_vllm.norm_linear(
            x, residual, gain, 1e-6, weight, None, None
        )
    expected = torch.rms_norm(total.double(), [HIDDEN], gain.double()) @ weight.double().T
    assert ours.called == (invariant == "1")
    assert torch.equal(total, x + residual)
    assert (result - expected).norm() < 0.01 * expected.norm()
