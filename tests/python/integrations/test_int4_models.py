"""Models in INT4, from other writers and from the converter."""

import json
import warnings
from contextlib import nullcontext

import pytest
import ragtile
import torch
import transformers
from checkpoints import convert, marker, quantized_names, run, stored, values, weight, write_model
from int4_writers import marker_of, random_int4, tensors_of, write_int4_model
from lora import adapter_weights, error, with_one_adapter
from ragtile.integrations.transformers import RagtileConfig, from_pretrained
from sweep import assert_runs_as, check, stock_outcome
from tiny_models import inputs_for, logits, tiny_model


@pytest.mark.parametrize(
    ("writer", "kind", "size", "symmetric", "only", "stock"),
    [
        ("compressed-tensors", "deepseek_v3", 32, True, ".experts.", "right"),
        ("compressed-tensors", "qwen3_moe", 64, False, "_proj", "refused"),
        ("awq", "qwen2", 128, False, "_proj", "right"),
        ("gptqmodel", "qwen2_moe", -1, True, "_proj", "right"),
        ("autogptq", "mixtral", 32, False, ".experts.", "refused"),
        ("auto_round", "phi3", 96, False, "_proj", "right"),
    ],
)
def test_a_writers_model_runs_and_is_saved(
    tmp_path, device, writer, kind, size, symmetric, only, stock
):
    expected = write_int4_model(tmp_path, tiny_model(kind), writer, size, symmetric, only)
    model = from_pretrained(tmp_path / "int4", device_map=device)
    assert_runs_as(model, expected, "int4")
    assert model.num_parameters() == expected.num_parameters()

    model.save_pretrained(tmp_path / "saved")
    before, after = ragtile.load(tmp_path / "int4"), ragtile.load(tmp_path / "saved")
    assert quantized_names(after) == quantized_names(before)
    for name in quantized_names(before):
        assert torch.equal(values(after[name]), values(before[name]))
    assert marker(tmp_path / "saved")["format"] == "pack-quantized"
    pytest.importorskip("compressed_tensors")  # transformers reads that format with it
    assert stock_outcome(expected, tmp_path / "saved").startswith(stock)


def test_an_fp16_model_through_an_auto_class(tmp_path, device):
    expected = write_int4_model(tmp_path, tiny_model("qwen2_moe").half(), "awq")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "int4", quantization_config=RagtileConfig(), device_map=device
    )
    assert model.dtype == torch.float16
    assert model.model.layers[0].self_attn.q_proj.weight.format == "int4_g32"
    assert_runs_as(model, expected, "int4")
    assert_runs_as(model.dequantize(), expected, "int4", rtol=2**-10)


def test_autogptqs_zero_biases_and_quantized_router(tmp_path):
    expected = write_int4_model(tmp_path, tiny_model("mixtral"), "autogptq", only="_moe.")
    tensors, config = stored(tmp_path / "int4"), (tmp_path / "int4/config.json").read_text()
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.zeros_like(tensors[name][0])
    folder = write_model(tmp_path / "biased", tensors, config=json.loads(config))
    with pytest.warns(UserWarning, match=r"such as .*\.gate\.weight, are decoded"):
        model = from_pretrained(folder)
    assert model.model.layers[0].mlp.experts.down_proj.format == "int4_g32"
    assert_runs_as(model, expected, "int4")


def test_stacks_under_gptqs_names(tmp_path):
    model = tiny_model("qwen3_moe")
    tensors = model.state_dict()
    for name in [name for name in tensors if ".experts." in name]:
        q = random_int4(tensors[name].shape, scale=0.01)
        tensors.pop(name).copy_(q.values)
        tensors |= tensors_of("gptq_v2", name, q)
    config = model.config.to_dict() | {"quantization_config": marker_of("gptq_v2")}
    ours = from_pretrained(write_model(tmp_path / "int4", tensors, config=config))
    assert_runs_as(ours, model, "int4")
    ours.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(ours))


@pytest.mark.parametrize(
    ("unusual", "stock"),
    [("self_attn.", "right"), (".down_proj", "refused"), (".experts.1.up_proj", "refused")],
)
@pytest.mark.parametrize("size", [64, 32])
def test_layers_that_differ_keep_their_values(tmp_path, unusual, stock, size):
    """Some have zero points and BF16 scales, and may have smaller groups."""
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path / "plain")
    plain, tensors, own = stored(tmp_path / "plain"), stored(tmp_path / "plain"), {}
    for layer in [name.removesuffix(".weight") for name in plain if "_proj" in name]:
        settings = (size, False, torch.bfloat16) if unusual in layer else (64, True, torch.float16)
        q = random_int4(tensors.pop(f"{layer}.weight").shape, *settings, scale=0.01)
        plain[f"{layer}.weight"], own[layer] = q.values, {"group_size": settings[0]}
        tensors |= tensors_of("auto_round", layer, q)
    config, quantization = model.config.to_dict(), marker_of("auto_round") | {"extra_config": own}
    expected = type(model).from_pretrained(write_model(tmp_path / "decoded", plain, config=config))
    write_model(tmp_path / "int4", tensors, config=config | {"quantization_config": quantization})
    is_decoded = size == 32 and "experts" in unusual  # A stack has one size of groups.
    with pytest.warns(UserWarning, match="are decoded") if is_decoded else nullcontext():
        ours = from_pretrained(tmp_path / "int4")
    ours.save_pretrained(tmp_path / "saved")
    for each in (ours, from_pretrained(tmp_path / "saved")):
        assert_runs_as(each, expected, "int4")
    assert stock_outcome(expected, tmp_path / "saved").startswith("right" if is_decoded else stock)


def test_zero_points_that_came_after_loading_are_saved(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "in")
    model = from_pretrained(tmp_path / "in", format="int4_g32")
    other = from_pretrained(tmp_path / "in", format="int4_g32", symmetric=False)
    model.save_pretrained(tmp_path / "state", state_dict=other.state_dict())
    assert torch.equal(logits(from_pretrained(tmp_path / "state")), logits(other))

    experts = model.model.layers[0].mlp.experts
    experts.down_proj = other.model.layers[0].mlp.experts.down_proj
    model.save_pretrained(tmp_path / "assigned")
    assert torch.equal(logits(from_pretrained(tmp_path / "assigned")), logits(model))


def test_partial_groups_are_saved_with_a_refusal(tmp_path):
    model = tiny_model("llama", intermediate_size=192)
    expected = write_int4_model(tmp_path, model, "gptq_v2", 128)
    from_pretrained(tmp_path / "int4").save_pretrained(tmp_path / "saved")
    assert_runs_as(from_pretrained(tmp_path / "saved"), expected, "int4")
    assert stock_outcome(expected, tmp_path / "saved").startswith("refused: partial groups")


def test_gpt2s_turned_layers_are_refused(tmp_path):
    write_int4_model(tmp_path, tiny_model("gpt2"), "autogptq", only="attn.c_proj")
    with pytest.raises(ValueError, match="INT4 weights in Conv1D layers"):
        from_pretrained(tmp_path / "int4")


@pytest.mark.parametrize(("writer", "symmetric"), [("awq", False), ("gptqmodel", True)])
def test_lora_has_the_gradients_of_stock_peft(tmp_path, device, writer, symmetric):
    stock = write_int4_model(tmp_path, tiny_model("qwen3_moe"), writer, 64, symmetric)
    stock.set_experts_implementation("eager")
    models = with_one_adapter(
        from_pretrained(tmp_path / "int4", device_map=device), stock.to(device)
    )
    for model in models:
        inputs = inputs_for(model.get_base_model())
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
    ours, theirs = map(adapter_weights, models)
    assert any("experts" in name for name in ours)
    for name, adapter in theirs.items():
        assert error(ours[name].grad, adapter.grad) < 0.1, name


@pytest.mark.parametrize(
    ("kind", "options", "stock"),
    [
        ("llama", "int4_g128 --asymmetric --include lm_head", "right"),
        ("qwen3_moe", "int4_g32", "right"),
        ("qwen3_moe", "int4_g64 --exclude layers.0", "refused"),
        ("qwen3_moe", "int4_g64 --exclude experts --asymmetric", "right"),
        ("granitemoe", "int4_g64 --asymmetric", "refused"),
        ("gpt_oss", "int4_g32 --asymmetric", "refused"),
        ("llama4_text", "int4_g128 --asymmetric", "right"),
    ],
)
def test_the_converters_result_is_read_or_refused(tmp_path, kind, options, stock):
    model = tiny_model(kind)
    model.save_pretrained(tmp_path / "in")
    assert check(type(model), tmp_path / "in", tmp_path / "out", options).startswith(stock)


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_quantizing_while_loading_is_converting(tmp_path, kind):
    tiny_model(kind).save_pretrained(tmp_path / "in")
    report = convert(tmp_path / "in", tmp_path / "out", "int4_g64 --asymmetric --method search")
    assert "to int4_g64 with zero points" in report
    model = from_pretrained(tmp_path / "in", format="int4_g64", symmetric=False, method="search")
    assert torch.equal(logits(model), logits(from_pretrained(tmp_path / "out")))
    model.save_pretrained(tmp_path / "saved")
    assert marker(tmp_path / "saved") == marker(tmp_path / "out")
    torch.testing.assert_close(stored(tmp_path / "saved"), stored(tmp_path / "out"), rtol=0, atol=0)


def test_zero_points_need_int4(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": weight(8, 64)})
    assert "only INT4 has zero points" in run(source, tmp_path / "out", "nvfp4 --asymmetric").stderr
    for format, message in (("nvfp4", "only INT4 has zero points"), (None, "needs a format")):
        with pytest.raises(ValueError, match=message):
            RagtileConfig(format, symmetric=False)


def test_a_model_that_the_groups_do_not_fit_loads_with_a_warning(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 3}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"79.9% of the weights.*K to be a multiple of 128"):
        from_pretrained(tmp_path, format="int4_g128")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stay unquantized")
        from_pretrained(tmp_path, format="int4_g64")
