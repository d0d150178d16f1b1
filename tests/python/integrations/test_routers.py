"""The routers of a model from `from_pretrained` run on `route`, and behave as they did."""

import copy
import inspect
import pickle
from unittest import mock

import peft
import pytest
import ragtile
import torch
from lora import adapter_weights, error, pair, with_one_adapter
from ragtile.integrations.transformers import from_pretrained
from tiny_models import inputs_for, logits, tiny_model, typical_error
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

GROUPED = {"n_routed_experts": 16, "num_local_experts": 16, "n_group": 4, "topk_group": 2}


def loaded(folder, kind, changes=None, **options):
    tiny_model(kind, **changes or {}).save_pretrained(folder)
    return from_pretrained(folder, format="mxfp4", formats={"*": "mxfp4"}, **options)


def last_router(model):
    return [m for name, m in model.named_modules() if name.endswith((".gate", ".router"))][-1]


def calls_of_route(model):
    with mock.patch("ragtile.route", wraps=ragtile.route) as route:
        logits(model)
    return route.call_count


def by_expert(results):
    scores, weights, ids = results if results[0].is_floating_point() else results[::-1]
    return torch.zeros_like(scores, dtype=torch.float32).scatter(1, ids, weights.float())


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen2_moe", {"norm_topk_prob": False}),
        ("qwen3_5_moe_text", {}),
        ("mixtral", {}),
        ("gpt_oss", {}),
        ("granitemoe", {}),
        ("deepseek_v3", GROUPED),
        ("glm4_moe", {"norm_topk_prob": False, "routed_scaling_factor": 1.5}),
        ("kimi_k25", {}),
    ],
)
@torch.no_grad()
def test_a_router_returns_what_its_class_does(tmp_path, device, kind, changes):
    model = loaded(tmp_path, kind, changes, device_map=device)
    assert calls_of_route(model)
    router, hidden = last_router(model), torch.randn(50, 128, device=device)
    for buffer in router.buffers():
        buffer.normal_(std=0.1)
    ours, stock = router(hidden), inspect.unwrap(type(router).forward)(router, hidden)
    torch.testing.assert_close(by_expert(ours), by_expert(stock), rtol=1e-3, atol=1e-5)
    router, hidden = router.bfloat16(), hidden.bfloat16()
    ours, stock = router(hidden), inspect.unwrap(type(router).forward)(router, hidden)
    assert [(each.shape, each.dtype) for each in ours] == [(s.shape, s.dtype) for s in stock]


def _clamped(router, hidden_states, forward=Qwen3MoeTopKRouter.forward):
    scores, weights, ids = forward(router, hidden_states)
    return scores, weights.clamp(max=0.99), ids


def _noisy(router, hidden_states, forward=Qwen3MoeTopKRouter.forward):
    return forward(router, torch.nn.functional.dropout(hidden_states, 0.1, router.training))


@pytest.mark.parametrize("forward", [_clamped, _noisy])
def test_a_router_that_computes_something_else_stays(tmp_path, monkeypatch, forward):
    monkeypatch.setattr(Qwen3MoeTopKRouter, "forward", forward)
    assert not calls_of_route(loaded(tmp_path, "qwen3_moe"))


def test_deepseek_v2s_groups_are_not_those_of_route(tmp_path):
    changes = GROUPED | {"topk_method": "group_limited_greedy", "num_experts_per_tok": 4}
    assert not calls_of_route(loaded(tmp_path, "deepseek_v2", changes))


def test_other_models_keep_their_routers(tmp_path):
    assert calls_of_route(loaded(tmp_path, "qwen3_moe"))
    assert not calls_of_route(tiny_model("qwen3_moe"))


@torch.no_grad()
def test_it_compiles_whole(tmp_path):
    block = loaded(tmp_path, "deepseek_v3", GROUPED).model.layers[1].mlp
    hidden, compiled = (
        torch.randn(2, 5, 128),
        torch.compile(block, fullgraph=True, backend="aot_eager"),
    )
    assert torch.equal(compiled(hidden), block(hidden))


@pytest.mark.parametrize("is_exact", [True, False])
def test_an_fp32_router_is_held_in_bf16_only_if_that_is_exact(tmp_path, is_exact):
    source = tiny_model("glm4_moe")
    weight = last_router(source).weight.mul_(1 if is_exact else 1.001)
    source.save_pretrained(tmp_path)
    stock = last_router(type(source).from_pretrained(tmp_path, dtype=torch.bfloat16)).weight
    model = from_pretrained(tmp_path, format="mxfp4", dtype=torch.bfloat16)
    assert last_router(model).weight.dtype == (torch.bfloat16 if is_exact else stock.dtype)
    assert torch.equal(last_router(model).weight.float(), weight.to(stock.dtype).float())
    torch.testing.assert_close(last_router(model.dequantize()).weight, stock, rtol=0, atol=0)


def test_a_changed_setting_is_followed(tmp_path):
    router = last_router(loaded(tmp_path, "qwen3_moe"))
    router.top_k = 3
    assert router(torch.randn(5, 128))[2].shape == (5, 3)


def test_logits_the_auxiliary_loss_and_a_routers_adapter(tmp_path, device):
    ours, stock = pair(tmp_path, device, "mxfp4", options=" --set *=mxfp4")
    models = with_one_adapter(ours, stock, target_parameters=["mlp.gate.weight"])
    inputs = inputs_for(ours)
    with mock.patch("ragtile.route", wraps=ragtile.route) as route:
        ours, stock = (
            model(**inputs, labels=inputs["input_ids"], output_router_logits=True)
            for model in models
        )
    assert route.call_count == 2
    assert error(torch.cat(ours.router_logits), torch.cat(stock.router_logits)) < 0.02
    assert error(ours.aux_loss, stock.aux_loss) < 0.02
    (ours.loss + stock.loss).backward()
    found, expected = map(adapter_weights, models)
    assert any(".gate." in name for name in found)
    for name, adapter in expected.items():
        assert error(found[name].grad, adapter.grad) < 0.1, name


def test_a_router_can_be_trained_whole(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp.gate"])
    model = peft.get_peft_model(loaded(tmp_path, "qwen3_moe"), config)
    inputs = inputs_for(model.get_base_model())
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert last_router(model).modules_to_save["default"].weight.grad.any()


def test_a_copy_uses_its_own_routers(tmp_path):
    model = loaded(tmp_path, "qwen3_moe")
    expected, copies = logits(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    last_router(model).weight.zero_()
    for other in copies:
        assert calls_of_route(other) == 2
        assert torch.equal(logits(other), expected)


def test_an_offloaded_router_and_then_a_plain_model(tmp_path):
    rest = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head", "model.layers.0"]
    last = ["self_attn", "input_layernorm", "post_attention_layernorm", "mlp.experts"]
    places = dict.fromkeys(rest + [f"model.layers.1.{name}" for name in last], "cpu")
    places["model.layers.1.mlp.gate"] = "disk"
    options = {"device_map": places, "offload_folder": tmp_path / "offload"}
    model = loaded(tmp_path / "model", "qwen3_moe", **options)
    assert last_router(model).weight.is_meta
    assert calls_of_route(model) == 2
    expected = logits(model)
    assert not calls_of_route(model.dequantize())
    assert typical_error(logits(model), expected) < 0.03
