"""Small models built with the real transformers package."""

import copy

import pytest
import ragtile
import torch
import transformers
from manual import run_recipe
from operands import assert_rows_close
from ragtile.integrations import transformers as integration
from reference import raw
from rounded_layer import TOLERANCE, rounded_moe
from tiny_models import tiny_model
from transformers.activations import ACT2FN
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

COMMON = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 192},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "intermediate_size": 96},
}


def build(kind, device, dtype=torch.bfloat16, **changes):
    integration.register()
    config = transformers.AutoConfig.for_model(kind, **COMMON | MODELS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="ragtile")
    return model.to(device, dtype)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def text(device):
    return torch.arange(1, 49, device=device).view(2, 24)


@torch.no_grad()
def logits(model, implementation="ragtile"):
    model.set_experts_implementation(implementation)
    return model(text(model.device)).logits.double()


@torch.no_grad()
def assert_experts_match_the_reference(experts, gate_up, down, **options):
    hidden = torch.randn(48, 128, device=down.device, dtype=torch.bfloat16)
    weights, ids = torch.rand(48, 4, device=down.device).topk(2)
    expected = rounded_moe(
        hidden=hidden, gate_up=gate_up, down=down, topk_ids=ids, topk_weights=weights, **options
    )
    assert_rows_close(experts(hidden, ids, weights), expected, TOLERANCE)


@pytest.mark.parametrize("kind", MODELS)
def test_experts_match_the_reference(device, kind):
    experts = experts_of(build(kind, device))
    weights, options = (experts.gate_up_proj, experts.down_proj), {}
    if kind == "gpt_oss":
        weights = [matrices.mT for matrices in weights]
        options = {"activation": "quick_gelu", "clamp": 7, "up_offset": 1, "interleaved": True}
        options["gate_up_bias"] = torch.nn.init.normal_(experts.gate_up_proj_bias, std=4)
        options["down_bias"] = torch.nn.init.normal_(experts.down_proj_bias)
    assert_experts_match_the_reference(experts, *weights, **options)


@pytest.mark.parametrize("kind", MODELS)
def test_logits_are_close_to_eager_experts(device, kind):
    model = build(kind, device)
    for name, parameter in experts_of(model).named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter)
    eager, ours = logits(model, "eager"), logits(model)
    assert_rows_close(ours, eager, 0.1)
    assert not torch.equal(ours, eager)
    integration.cache_weights(model)
    assert torch.equal(logits(model), ours)


@pytest.mark.parametrize("kind", MODELS)
def test_training_follows_eager_experts(device, kind):
    ours = build(kind, device, torch.float32)
    eager = copy.deepcopy(ours)
    eager.set_experts_implementation("eager")

    def losses(model):
        optimizer = torch.optim.SGD(experts_of(model).parameters(), lr=0.3)
        for _ in range(4):
            integration.cache_weights(model)
            loss = model(text(device), labels=text(device)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    expected = list(losses(eager))
    assert expected[-1] < 0.9 * expected[0]
    assert list(losses(ours)) == pytest.approx(expected, rel=0.02)


def test_the_manual_s_recipe(tmp_path):
    model = build("mixtral", "cpu", torch.float32)
    model.save_pretrained(tmp_path)
    names = {"name": tmp_path, "AutoModelForCausalLM": transformers.AutoModelForCausalLM}
    loaded = run_recipe("models.md", "cache_weights", **names)["model"]
    assert torch.equal(loaded(text("cpu")).logits.double(), logits(model))


def with_fp8_experts(model, **options):
    plain = experts_of(model)
    config = transformers.FineGrainedFP8Config(**options)
    others = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    replace_with_fp8_linear(model, others, config, pre_quantized=True)
    return plain, experts_of(model).to_empty(device=plain.down_proj.device)


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_fp8_experts_are_used_as_stored(device, scale_format):
    model = build("qwen3_moe", device, moe_intermediate_size=128)
    reference = copy.deepcopy(model)
    plain, fp8 = with_fp8_experts(model, scale_fmt=scale_format)
    stored = []
    for name in ("gate_up_proj", "down_proj"):
        q = ragtile.quantize(getattr(plain, name).detach(), "fp8_128x128", pow2_scales=True)
        getattr(fp8, name).data.copy_(q.data)
        getattr(fp8, f"{name}_scale_inv").data.copy_(q.scales)
        getattr(experts_of(reference), name).data.copy_(ragtile.dequantize(q))
        stored.append(q)
    assert_experts_match_the_reference(fp8, *stored)
    assert_rows_close(logits(model), logits(reference, "eager"), 0.07)


@pytest.mark.parametrize(
    ("act_fn", "activation"),
    [
        (ACT2FN["gelu"], "gelu"),
        (ACT2FN["gelu_pytorch_tanh"], "gelu_tanh"),
        (ACT2FN["quick_gelu"], "quick_gelu"),
        (torch.nn.GELU("tanh"), "gelu_tanh"),
        (torch.nn.functional.silu, "silu"),
    ],
)
def test_the_activation_is_the_model_s(act_fn, activation):
    experts = experts_of(build("mixtral", "cpu"))
    del experts.act_fn
    experts.act_fn = act_fn
    hidden, (weights, ids) = torch.randn(9, 128), torch.rand(9, 4).topk(2)
    arguments = (hidden, experts.gate_up_proj, experts.down_proj, ids, weights)
    expected = ragtile.moe(*arguments, activation=activation)
    assert torch.equal(experts(hidden, ids, weights), expected)


def test_a_gate_s_settings_are_found_however_it_reads_them():
    experts = experts_of(build("mixtral", "cpu"))

    class Shifted(type(experts)):
        def _apply_gate(self, rows):
            gate, up = rows.chunk(2, -1)
            return self.act_fn(gate) * (up + getattr(self, "shift", 0))

    experts.__class__ = Shifted
    assert_experts_match_the_reference(experts, *experts.parameters())
    experts.shift = 1
    assert_experts_match_the_reference(experts, *experts.parameters(), up_offset=1)
    experts.shift = torch.tensor(1)
    with pytest.raises(ValueError, match="needs shift, which is not a number"):
        assert_experts_match_the_reference(experts, *experts.parameters(), up_offset=1)


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
def test_experts_compile_whole(device, kind):
    torch.compiler.reset()
    experts = experts_of(build(kind, device)).requires_grad_(False)
    weights, ids = torch.rand(9, 4, device=device).topk(2)
    inputs = (torch.randn(9, 128, device=device), ids, weights)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert raw(compiled(*inputs)) == raw(experts(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(experts_of(m), "act_fn", torch.nn.ReLU()), "MixtralExperts.*ReLU"),
        (lambda m: setattr(experts_of(m), "has_post_expert_norm", True), "norm after each expert"),
        (lambda m: setattr(experts_of(m), "_apply_gate", torch.neg), "not that of its class"),
        (lambda m: (setattr(m.config, "intermediate_size", 96), with_fp8_experts(m)), "not divide"),
        (lambda m: with_fp8_experts(m, weight_block_size=(64, 64)), r"block_size is \(64, 64\)"),
        (lambda m: with_fp8_experts(m, activation_scheme="static"), "FP8Experts.*'static'"),
    ],
)
def test_a_variant_that_cannot_be_served_is_refused_by_name(change, message):
    model = build("mixtral", "cpu")
    change(model)
    with pytest.raises(ValueError, match=message):
        logits(model)


def test_experts_with_no_gate_run_and_train(device):
    integration.register()
    model = tiny_model("nemotron_h").to(device)
    experts = next(module for module in model.modules() if hasattr(module, "has_gate"))
    hidden = torch.randn(48, experts.hidden_dim, device=device)
    weights, ids = torch.rand(48, 4, device=device).topk(2)

    def results(implementation):
        model.set_experts_implementation(implementation)
        output = experts.requires_grad_()(hidden, ids, weights)
        return output, *torch.autograd.grad(output.square().sum(), list(experts.parameters()))

    for ours, eager in zip(results("ragtile"), results("eager"), strict=True):
        assert 0 < (ours - eager).norm() < 0.12 * eager.norm()


def test_a_model_outside_the_interface_is_said_to_have_no_experts():
    integration.register()
    model = tiny_model("llama4_text")
    with pytest.warns(UserWarning, match="found no experts in Llama4ForCausalLM"):
        integration.cache_weights(model)
    model.config._experts_implementation = "ragtile"
    with pytest.raises(ValueError, match="found no experts"):
        integration.cache_weights(model)
