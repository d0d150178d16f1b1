"""`from_pretrained` on FP8 with few scales, on NVFP4 with many, and with FP8 activations."""

import json

import pytest
import ragtile
import torch
from checkpoints import assert_same_bytes, convert, marker, stored, values, write_json
from layers import FP8_ACTIVATIONS, quantized_weight
from per_token import PER_TOKEN
from published import compressed
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import save_file
from sweep import assert_runs_as, decoded_model, misreading
from tiny_models import logits, tiny_model, typical_error

pytestmark = pytest.mark.filterwarnings("error:.*are decoded as they load")


def converted(kind, folder, format, **changes):
    model = tiny_model(kind, **changes)
    model.save_pretrained(folder / "in")
    convert(folder / "in", folder / "out", format)
    return type(model), folder / "in", folder / "out"


def requantize(folder, strategy_of):
    """Gives the FP8 weights a scale for each channel or tensor, as llm-compressor writes them."""
    tensors = stored(folder)
    for name, weight in ragtile.load(folder).items():
        if isinstance(weight, ragtile.Quantized) and (strategy := strategy_of(name)):
            q = quantized_weight(values(weight), f"per_{strategy}")
            tensors.pop(f"{name}_scale_inv", None)
            is_one = q.scales.shape == (1, 1)
            tensors |= {name: q.data, f"{name}_scale": q.scales[0] if is_one else q.scales}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = compressed("float-quantized", type="float", num_bits=8)
    write_json(folder / "config.json", config)


def assert_saves_as_it_came(model, folder, saved):
    model.save_pretrained(saved)
    before, after = stored(folder), stored(saved)
    assert after.keys() == before.keys()
    for name, tensor in before.items():
        assert_same_bytes(after[name], tensor)


def strategies(folder):
    return {group["weights"]["strategy"] for group in marker(folder)["config_groups"].values()}


@pytest.mark.parametrize("strategy", [None, "channel", "tensor"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "granitemoe", "llama4_text"])
def test_fp8_1x128_stays_quantized_and_is_saved_as_it_came(tmp_path, device, kind, strategy):
    model_class, source, out = converted(kind, tmp_path, "fp8_1x128", hidden_size=256)
    requantize(out, lambda _: strategy)
    model = from_pretrained(out, device_map=device)
    assert_runs_as(model, decoded_model(model_class, source, out), "fp8_128x128")
    scales = model.model.layers[0].self_attn.q_proj.weight.scales
    wanted = {None: (len(scales), 2), "channel": (len(scales), 1), "tensor": (1, 1)}
    assert scales.shape == wanted[strategy]
    size = sum(tensor.nbytes for tensor in stored(out).values())
    assert model.get_memory_footprint() == pytest.approx(size, rel=0.01)
    assert_saves_as_it_came(model, out, tmp_path / "saved")


@pytest.mark.parametrize("strategy", ["channel", "tensor"])
def test_stock_transformers_reads_what_is_saved(tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 128}
    model_class, source, out = converted("llama", tmp_path, "fp8_1x128", **sizes)
    requantize(out, lambda _: strategy)
    from_pretrained(out).save_pretrained(tmp_path / "saved")
    assert strategies(tmp_path / "saved") == {strategy}
    assert misreading(decoded_model(model_class, source, out), tmp_path / "saved") is None


def test_experts_of_every_granularity_share_one_stack(tmp_path):
    model_class, source, out = converted("qwen3_moe", tmp_path, "fp8_1x128", hidden_size=256)
    requantize(out, lambda name: "tensor" if "gate" in name else "channel" * (".1.up" in name))
    model = from_pretrained(out)
    assert_runs_as(model, decoded_model(model_class, source, out), "fp8_128x128")
    assert_saves_as_it_came(model, out, tmp_path / "saved")
    assert strategies(tmp_path / "saved") == {"tensor", "channel", "group"}


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_per_tensor_stacks_that_are_stored_transposed(tmp_path, kind):
    model_class, source, out = converted(kind, tmp_path, "fp8_128x128")
    requantize(out, lambda _: "tensor")
    model = from_pretrained(out)
    assert_runs_as(model, decoded_model(model_class, source, out), "fp8_128x128")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4_text"])
def test_a_gate_and_an_up_of_different_global_scales_share_one_stack(tmp_path, device, kind):
    model_class, source, out = converted(kind, tmp_path, "nvfp4")
    tensors = stored(out)
    for name, tensor in tensors.items():
        if name.endswith("up_proj.weight_global_scale"):
            tensor /= 2 if ".layers.0." in name else 1
    save_file(tensors, out / "model.safetensors")
    model = from_pretrained(out, device_map=device)
    stacks = [module.gate_up_proj for module in model.modules() if hasattr(module, "gate_up_proj")]
    assert [stack.global_scale.dim() for stack in stacks] == [3, 1]
    assert_runs_as(model, decoded_model(model_class, source, out), "nvfp4")
    assert_saves_as_it_came(model, out, tmp_path / "saved")


@pytest.mark.parametrize(
    ("kind", "format", "option"),
    [
        *(
            (kind, "mxfp4", FP8_ACTIVATIONS)
            for kind in ("llama", "gpt_oss", "llama4_text", "nemotron_h")
        ),
        ("gpt_oss", "mxfp4", PER_TOKEN),
        ("qwen3_moe", "nvfp4", PER_TOKEN),
        ("llama", "int4_g32", PER_TOKEN),
    ],
    ids=str,
)
def test_4_bits_run_with_either_activations(tmp_path, device, kind, format, option):
    _, _, out = converted(kind, tmp_path, format)
    bf16, fp8 = (from_pretrained(out, device_map=device, **o) for o in ({}, option))
    assert 0 < typical_error(logits(fp8), logits(bf16)) < 0.15
    hidden = torch.randn(4, fp8.config.hidden_size, device=device)
    routing = torch.zeros(4, 1, dtype=torch.int64, device=device), hidden[:, :1]
    for name, module in fp8.named_modules():
        if type(module).__name__ == "QuantizedExperts":
            other = bf16.get_submodule(name)
            assert 0.01 < typical_error(module(hidden, *routing), other(hidden, *routing)) < 0.1


@pytest.mark.parametrize(
    ("format", "activation_format", "message"),
    [("nvfp4", "fp8_1x128", r"\.weight has format nvfp4"), ("mxfp4", "fp8", "must be None or")],
)
def test_activations_that_cannot_run_are_refused(tmp_path, format, activation_format, message):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, format=format, activation_format=activation_format)


def test_fp8_per_token_is_refused_if_no_whole_layer_has_4_bits(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    mixed = {"format": "fp8_128x128", "formats": {"experts.down_proj": "nvfp4"}}
    with pytest.raises(ValueError, match="has format fp8_128x128; only weights in"):
        from_pretrained(tmp_path, activation_format="fp8_per_token", **mixed)


@pytest.mark.parametrize("activation_format", ["fp8_per_token", "fp8_1x128"])
def test_fp8_activations_are_refused_for_plain_experts_in_a_cache(tmp_path, activation_format):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="the model has format bfloat16; only weights in"):
        from_pretrained(tmp_path, expert_cache="4MB", activation_format=activation_format)
