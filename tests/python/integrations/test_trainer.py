"""transformers' real Trainer."""

import copy
import functools

import peft
import pytest
import torch
import transformers
from checkpoints import stored
from lora import lora_config
from manual import run_recipe
from ragtile.integrations import transformers as integration
from ranks import on_ranks, weight_quantizations
from reference import raw
from small_lm import STACKS, samples, small_lm, texts

STEPS = 8


def arguments(folder, device="cpu", **changes):
    options = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "learning_rate": 3e-3,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_steps": 4,
        "logging_steps": 1,
        "bf16": True,
        "use_cpu": str(device) == "cpu",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return transformers.TrainingArguments(str(folder), **options | changes)


def losses_of(trainer):
    entries = trainer.state.log_history
    return [entry[key] for entry in entries for key in ("loss", "eval_loss") if key in entry]


def train(model, options, checkpoint=None):
    data = {"train_dataset": samples(192), "eval_dataset": samples(16, seed=1)}
    trainer = transformers.Trainer(model, options, **data)
    trainer.train(checkpoint)
    return losses_of(trainer)


def cached(model):
    integration.cache_weights(model)
    return model


def test_the_recipe_tracks_bf16_and_quantizes_once_for_each_step(device, tmp_path):
    small_lm("eager").save_pretrained(tmp_path / "model")
    expected = train(small_lm("eager"), arguments(tmp_path, device))
    names = {"name": tmp_path / "model", "arguments": arguments(tmp_path, device)}
    with weight_quantizations() as shapes:
        names = run_recipe(
            "training.md", "Trainer(", **names, texts=samples(192), held_out=samples(16, seed=1)
        )
    losses = losses_of(names["trainer"])
    assert len(losses) == STEPS + 2
    assert expected[-1] < 0.8 * expected[0]
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.01)
    # The others are after the weights are loaded, saved and, for a GPU, moved.
    assert len(shapes) == STACKS * (STEPS + 2 + (device.type == "cuda"))


def test_a_cache_changes_no_loss_with_activation_checkpointing(tmp_path):
    options = arguments(tmp_path, gradient_checkpointing=True, optim="adamw_torch", max_steps=4)
    assert train(cached(small_lm()), options) == train(small_lm(), options)


def test_a_cache_follows_the_checkpoints_that_are_loaded(tmp_path):
    options = arguments(tmp_path, load_best_model_at_end=True, gradient_accumulation_steps=2)
    expected = train(small_lm(), options)
    assert train(cached(small_lm()), options, str(tmp_path / "checkpoint-4")) == expected


def with_adapters(folder):
    small_lm().save_pretrained(folder)
    return peft.get_peft_model(
        integration.from_pretrained(folder, format="nvfp4"), lora_config(task_type="CAUSAL_LM")
    )


def in_shards(model):
    """A real model's are 50 GB. These end in the middle of a layer's experts."""
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size="300KB")
    return model


MODELS = {
    "qwen3_moe": lambda _: small_lm(),
    "mixtral in shards": lambda _: in_shards(small_lm(kind="mixtral")),
    "granitemoe": lambda _: small_lm(kind="granitemoe"),
    "nvfp4 with adapters": with_adapters,
}


@pytest.mark.parametrize("name", MODELS)
def test_resuming_and_the_best_model_have_the_checkpoints_weights(tmp_path, name):
    steps = {"max_steps": 2, "eval_steps": 1, "save_steps": 1, "gradient_accumulation_steps": 1}
    first, resumed, best = (MODELS[name](tmp_path / "base") for _ in range(3))
    train(first, arguments(tmp_path / "a", **steps))
    train(resumed, arguments(tmp_path / "b", **steps), str(tmp_path / "a/checkpoint-1"))
    torch.testing.assert_close(resumed.state_dict(), first.state_dict(), rtol=0, atol=0)

    # The greatest loss is that of the first step.
    worst = {"load_best_model_at_end": True, "greater_is_better": True}
    train(best, arguments(tmp_path / "c", **steps, **worst))
    best.save_pretrained(tmp_path / "best")
    expected = stored(tmp_path / "a/checkpoint-1")
    torch.testing.assert_close(stored(tmp_path / "best"), expected, rtol=0, atol=0)


def train_a_replica(folder):
    with weight_quantizations() as shapes:
        options = arguments(folder, per_device_train_batch_size=2, ddp_backend="gloo")
        return train(cached(small_lm()), options), len(shapes)


def test_two_replicas_train_like_one_process(tmp_path):
    expected = train(small_lm("eager"), arguments(tmp_path / "one"))
    for losses, count in on_ranks(2, train_a_replica, tmp_path / "two"):
        assert losses == pytest.approx(expected, rel=0.01)
        assert count <= STACKS * (STEPS + 3)  # DDP begins by overwriting the weights.


def test_chosen_layers_stay_in_bf16():
    model, text = cached(small_lm().bfloat16()), texts(2)
    run_recipe("training.md", "keep_in_bf16(model, ", model=model, integration=integration)
    with weight_quantizations() as shapes:
        states = cached(model)(text, output_hidden_states=True).hidden_states
    expected = small_lm("grouped_mm").bfloat16()(text, output_hidden_states=True).hidden_states
    assert [torch.equal(*pair) for pair in zip(states, expected, strict=True)] == [
        True,
        True,
        False,
    ]
    assert len(shapes) == 2


def test_layers_that_cannot_stay_in_bf16_are_refused(tmp_path):
    model = small_lm()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts is stored quantized"):
        integration.keep_in_bf16(integration.from_pretrained(tmp_path, format="nvfp4"), "layers.0")
    with pytest.raises(ValueError, match=r"'layers.2' matches none .* model.layers.0.mlp.experts"):
        integration.keep_in_bf16(model, "layers.0", "layers.2")
    with pytest.raises(TypeError, match="call it as keep_in_bf16"):
        integration.keep_in_bf16(model, ["layers.0"])
    model.model.layers[1].mlp.experts.to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts is stored quantized"):
        integration.keep_in_bf16(model, "layers.*")


def test_a_model_is_cached_before_it_has_values_and_can_be_copied():
    source, text = small_lm(), texts(2)
    model = cached(small_lm().to("meta"))
    model.load_state_dict(source.state_dict(), assign=True)
    model.model.rotary_emb = source.model.rotary_emb
    with torch.no_grad():
        expected = raw(source(text).logits)
        assert raw(model(text).logits) == expected
        twin = copy.deepcopy(model)
        model.model.layers[0].mlp.experts.down_proj.zero_()
        with weight_quantizations() as shapes:
            assert raw(twin(text).logits) == expected != raw(model(text).logits)
    assert len(shapes) == 1
