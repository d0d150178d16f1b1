"""Whole models with adapters, used as PEFT's and transformers' manuals say."""

import copy
import re
from pathlib import Path

import peft
import pytest
import ragtile
import torch
import transformers
from lora import (
    adapter_weights,
    all_experts,
    error,
    lora_config,
    pair,
    randomize,
    stock_model,
    with_one_adapter,
)
from ragtile.integrations import peft as peft_integration
from ragtile.integrations.transformers import from_pretrained
from ranks import on_ranks, own_share, weight_quantizations, whole
from safetensors.torch import load_file
from tiny_models import logits, tiny_model, typical_error
from torch.distributed.fsdp import fully_shard
from versions import needs

SAMPLES = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 67).view(4, 16)]


def saved(folder):
    config = peft.PeftConfig.from_pretrained(folder).to_dict()
    del config["base_model_name_or_path"]
    return config, load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("base", "kind", "targets"),
    [
        ("plain", "mixtral", {}),
        ("fp8_128x128", "qwen3_moe", {"target_modules": "all-linear", "target_parameters": None}),
        ("mxfp4", "gpt_oss", {"use_rslora": True, "rank_pattern": {"down_proj": 2}}),
        ("nvfp4", "granitemoe", {"modules_to_save": ["norm"]}),
        ("nvfp4", "llama4_text", {}),
    ],
)
def test_adapters_pass_to_and_from_a_stock_model(tmp_path, device, base, kind, targets):
    ours, stock = pair(tmp_path, device, base, kind)
    unadapted = logits(stock)
    for name, (maker, user) in {"ours": (ours, stock), "stock": (stock, ours)}.items():
        maker = randomize(peft.get_peft_model(copy.deepcopy(maker), lora_config(**targets)), 0.05)
        maker.save_pretrained(tmp_path / name)
        user = peft.PeftModel.from_pretrained(copy.deepcopy(user), tmp_path / name)
        assert typical_error(logits(user), logits(maker)) < 0.07
        assert typical_error(logits(user), unadapted) > 0.25
    (config, tensors), (stock_config, stock_tensors) = (
        saved(tmp_path / name) for name in ("ours", "stock")
    )
    assert config == stock_config
    assert any(".experts.base_layer." in name for name in tensors)
    assert {name: (t.shape, t.dtype) for name, t in tensors.items()} == {
        name: (t.shape, t.dtype) for name, t in stock_tensors.items()
    }


def trained_losses(model, folder, device, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
        **options,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES)
    first = trainer.evaluate()["eval_loss"]
    trainer.train()
    return [first, *(log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log)]


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("plain", {"gradient_checkpointing": True}),
        ("stored_fp8", {}),
        ("fp8_128x128", {"bf16": True}),
        ("nvfp4", {"gradient_checkpointing": True}),
    ],
)
def test_trainer_tracks_the_bf16_loss_and_quantizes_the_base_once(tmp_path, device, base, options):
    ours, stock = pair(tmp_path, device, base)
    stock = peft.get_peft_model(stock, lora_config(task_type="CAUSAL_LM"))
    with weight_quantizations() as quantizations:
        ours = peft.get_peft_model(ours, lora_config(task_type="CAUSAL_LM"))
        ours.load_state_dict(adapter_weights(stock), strict=False)
        losses = trained_losses(ours, tmp_path / "ours", device, **options)
    expected = trained_losses(stock, tmp_path / "stock", device, **options)
    assert expected[-1] < 0.93 * expected[0]
    assert losses == pytest.approx(expected, rel=0.004)
    assert len(quantizations) == (2 * len(all_experts(ours)) if base == "plain" else 0)
    assert all(tensor.any() for tensor in saved(tmp_path / "ours" / "checkpoint-4")[1].values())


def gradients_on_ranks(folder, wrapping):
    model = from_pretrained(folder / "converted")
    model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    ids = torch.stack([sample["input_ids"] for sample in SAMPLES])
    if wrapping == "fsdp":
        for module in (*model.get_base_model().model.layers, model):
            fully_shard(module)
    elif wrapping == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    ids = own_share(ids) if wrapping else ids
    model(ids, labels=ids).loss.backward()
    return torch.cat([whole(weight.grad).flatten() for weight in adapter_weights(model).values()])


def gradients_under_each_wrapping(folder):
    return [gradients_on_ranks(folder, wrapping) for wrapping in ("ddp", "fsdp")]


@needs("torch", "2.12", "FSDP2 refuses integer parameters")
def test_two_ranks_get_the_gradients_of_one_process(tmp_path):
    with_one_adapter(*pair(tmp_path, "cpu", "nvfp4"))[0].save_pretrained(tmp_path / "adapter")
    expected = gradients_on_ranks(tmp_path, None)
    for results in on_ranks(2, gradients_under_each_wrapping, tmp_path):
        assert all(error(gradients, expected) < 0.02 for gradients in results)


@pytest.mark.parametrize("base", ["plain", "nvfp4"])
def test_adapters_can_be_switched_combined_disabled_and_unloaded(tmp_path, device, base):
    ours, stock = pair(tmp_path, device, base)
    unadapted, names = logits(ours), list(ours.state_dict())
    ours, stock = with_one_adapter(ours, stock)
    for model in (ours, stock):
        model.add_adapter("other", lora_config(r=7, target_modules=["v_proj"]))
    ours.load_state_dict(adapter_weights(randomize(stock, 0.05)), strict=False)
    results = [unadapted]
    for active in (["default"], ["other"], ["default", "other"]):
        for model in (ours, stock):
            model.base_model.set_adapter(active)
        assert typical_error(logits(ours), logits(stock)) < 0.05
        assert all(typical_error(logits(ours), earlier) > 0.15 for earlier in results)
        results.append(logits(ours))
    with ours.disable_adapter():
        assert torch.equal(logits(ours), unadapted)
    ours.delete_adapter("default")
    assert torch.equal(logits(ours), results[2])
    ours = ours.unload()
    assert list(ours.state_dict()) == names
    assert torch.equal(logits(ours), unadapted)


def test_transformers_own_adapter_methods(tmp_path, device):
    ours = pair(tmp_path, device, "nvfp4")[0]
    other, unadapted = copy.deepcopy(ours), logits(ours)
    ours.add_adapter(lora_config())
    randomize(ours, 0.05).save_pretrained(tmp_path / "adapter")
    other.load_adapter(str(tmp_path / "adapter"))
    assert torch.equal(logits(other), logits(ours))
    assert typical_error(logits(other), unadapted) > 0.25


@pytest.mark.parametrize("base", ["plain", "nvfp4"])
def test_adapters_on_attention_alone_get_gradients_through_the_experts(tmp_path, device, base):
    models = with_one_adapter(*pair(tmp_path, device, base), target_parameters=None)
    ids = SAMPLES[0]["input_ids"][None].to(device)
    ours, stock = (
        torch.autograd.grad(model(ids, labels=ids).loss, list(adapter_weights(model).values()))
        for model in models
    )
    assert error(*(torch.cat([g.flatten() for g in each]) for each in (ours, stock))) < 0.1


def test_merging_into_plain_experts_refreshes_their_cache(tmp_path, device):
    ours = with_one_adapter(*pair(tmp_path, device, "plain"))[0]
    expected = logits(ours)
    ours.merge_adapter()
    assert typical_error(logits(ours), expected) < 0.05
    ours.unmerge_adapter()
    assert typical_error(logits(ours), expected) < 0.05


def test_a_quantized_linear_layer_in_any_module(tmp_path, device):
    peft_integration.register()
    plain = torch.nn.Linear(128, 64, device=device)
    weight = ragtile.quantize(plain.weight.detach(), "mxfp4")
    plain.weight.data = ragtile.dequantize(weight, torch.float32)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(torch.nn.Sequential(plain), config)
    stock.save_pretrained(tmp_path)
    layer = ragtile.nn.QuantizedLinear(weight, plain.bias)
    ours = peft.PeftModel.from_pretrained(
        torch.nn.Sequential(layer), tmp_path, low_cpu_mem_usage=True
    )
    x = torch.randn(9, 128, device=device)
    assert type(layer) is ragtile.nn.QuantizedLinear
    assert error(ours(x), stock(x)) < 0.01 < error(layer(x), stock(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True, "target_parameters": None}, "use_dora needs the plain weight of .*q_p"),
        ({"use_dora": True, "target_modules": []}, "use_dora needs .*experts.gate_up_proj"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' needs the plain weight"),
        ({"modules_to_save": ["self_attn"]}, "train all of .*self_attn, but it has quantized"),
        ({"target_parameters": ["v_proj.weight"]}, "name its layer in target_modules"),
        ({"target_modules": ["experts"], "target_parameters": None}, "in target_parameters"),
        ({"lora_dropout": 0.1}, "does not work with lora_dropout"),
    ],
)
def test_what_needs_a_plain_weight_is_refused(tmp_path, changes, message):
    tiny_model("granitemoe").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, format="mxfp4")
    names = set(model.state_dict())
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(model, lora_config(**changes))
    left = (name.replace(".base_layer", "") for name in model.state_dict() if "lora_" not in name)
    assert set(left) == names


@pytest.mark.parametrize("base", ["stored_fp8", "nvfp4"])
def test_merging_into_quantized_weights_is_refused_before_any_change(tmp_path, base):
    ours = with_one_adapter(*pair(tmp_path, "cpu", base))[0]
    expected = logits(ours)
    for merge in (ours.merge_and_unload, ours.merge_adapter):
        with pytest.raises(ValueError, match="is quantized, and rounding would lose an adapter"):
            merge()
    assert torch.equal(logits(ours), expected)


def test_an_offloaded_layer_is_refused(tmp_path):
    tiny_model("granitemoe").save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu")
    places |= {"lm_head": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    model = from_pretrained(tmp_path, format="mxfp4", device_map=places, offload_folder=tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\..* is offloaded"):
        peft.get_peft_model(model, lora_config())


def test_an_old_peft_is_named(monkeypatch):
    monkeypatch.setattr(peft_integration.metadata, "version", lambda _: "0.18.1")
    with pytest.warns(UserWarning, match="cannot take LoRA adapters: PEFT is version 0.18.1"):
        ragtile.integrations.transformers.register()


def test_the_manual_s_recipes(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "fine-tuning.md").read_text()
    page = re.sub(r"(?s)## TRL.*?(?=## )", "", page)  # tests/harnesses runs that one
    monkeypatch.chdir(tmp_path)
    tiny_model("granitemoe").save_pretrained("granite")
    names, results = {"name": "granite", "samples": SAMPLES}, []
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(re.sub(r"ibm-granite/[\w.-]+", "granite", block), names)
        results.append(logits(names["model"].eval()))
    trained, loaded, merged, plain = results
    effect = trained - logits(from_pretrained("granite", format="nvfp4"))
    assert (loaded - trained).norm() < 0.3 * effect.norm()
    in_bf16 = logits(stock_model("merged", "cpu"))
    assert typical_error(plain, in_bf16) < 0.5 * typical_error(
        plain, logits(stock_model("granite", "cpu"))
    )
    assert typical_error(merged, in_bf16) < 0.3
