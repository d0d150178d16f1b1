"""What AutoRound, GPTQModel and AutoAWQ write loads to the values that their own layers give."""

import pytest
import ragtile
import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm as auto_round_awq
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from ragtile.integrations.transformers import from_pretrained
from tiny_models import (
    TOKENS,
    WEIGHT_COUNTS,
    assert_converts,
    assert_near_original,
    load_quantized,
    new_model,
    new_tokenizer,
    stored,
    values,
)


def awq_parts(tensors, name):
    qweight, qzeros, scales = (
        tensors[name.removesuffix("weight") + part] for part in ("qweight", "qzeros", "scales")
    )
    return qweight, qzeros, scales.float()


def auto_round(folder, kind, format, **options):
    model = new_model(kind, folder / "in")
    options = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False} | options
    writer = AutoRound(model, new_tokenizer(folder / "in"), device_map="cpu", **options)
    writer.quantize_and_save(str(folder / "out"), format=format)
    return next((folder / "out").rglob("config.json")).parent


def auto_rounds_values(order, tensors, name, shape):
    qweight, qzeros, scales = awq_parts(tensors, name)
    size = shape[1] // len(scales)
    if order == "awq":
        return auto_round_awq(qweight, qzeros, scales, 4, size).T
    layer = order.QuantLinear(4, size, shape[1], shape[0], bias=False)
    layer.qweight, layer.qzeros, layer.scales = qweight, qzeros, scales
    return layer(torch.eye(shape[1])).T


OWN_SETTINGS = {"o_proj": {"group_size": 64}, "model.layers.0.self_attn.k_proj": {"bits": 16}}


@pytest.mark.parametrize(
    ("kind", "format", "options", "order"),
    [
        ("qwen3_moe", "auto_round", {"group_size": 32}, qlinear_torch_zp),
        ("qwen3_moe", "auto_round", {"sym": False}, "awq"),
        ("llama", "auto_round", {"layer_config": OWN_SETTINGS}, qlinear_torch_zp),
        ("llama", "auto_round:gptqmodel", {"sym": False, "group_size": -1}, qlinear_torch),
        ("llama", "auto_round:auto_gptq", {"sym": False}, qlinear_torch_zp),
        ("llama", "auto_gptq", {"layer_config": OWN_SETTINGS}, qlinear_torch_zp),
        ("llama", "auto_awq", {}, "awq"),
    ],
)
def test_auto_round(tmp_path, kind, format, options, order):
    folder = auto_round(tmp_path, kind, format, **options)
    ours, tensors, original = load_quantized(folder), stored(folder), stored(tmp_path / "in")
    assert len(ours) == WEIGHT_COUNTS[kind] - ("layer_config" in options)
    for name, q in ours.items():
        assert torch.equal(values(q), auto_rounds_values(order, tensors, name, q.shape))
        assert_near_original(q, original[name])
        assert (q.zero_points is None) == options.get("sym", True) == bool((q.scales < 0).any())


def test_auto_rounds_mixed_bits_are_refused_by_name(tmp_path):
    folder = auto_round(tmp_path, "llama", "auto_round", layer_config={"o_proj": {"bits": 8}})
    with pytest.raises(ValueError, match=r"INT8 weights from AutoRound.*o_proj"):
        ragtile.load(folder)


def gptqmodel(folder, kind, **options):
    model = new_model(kind, folder / "in")
    with torch.no_grad():  # A group with no negative value has the zero point 0.
        model.model.layers[0].self_attn.o_proj.weight[::3].abs_()
    model.save_pretrained(folder / "in")
    new_tokenizer(folder / "in")
    config = QuantizeConfig(bits=4, group_size=32, device="cpu", offload_to_disk=False, **options)
    writer = GPTQModel.load(str(folder / "in"), config)
    samples = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in TOKENS.tolist()]
    writer.quantize(samples, batch_size=1, backend=BACKEND.GPTQ_TORCH)
    writer.save(str(folder / "out"))
    return folder / "out"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", {"sym": True}),
        (
            "llama",
            {"sym": False, "dynamic": {"-:.*k_proj": {}, "+:.*up_proj": {"group_size": 128}}},
        ),
        ("llama", {"sym": False, "format": "gptq_v2", "desc_act": False}),
    ],
)
def test_gptqmodel(tmp_path, kind, options):
    folder = gptqmodel(tmp_path, kind, **options)
    ours, original = load_quantized(folder), stored(tmp_path / "in")
    theirs = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.GPTQ_TORCH).model
    assert len(ours) == WEIGHT_COUNTS[kind] - ("dynamic" in options)
    for name, q in ours.items():
        layer = theirs.get_submodule(name.removesuffix(".weight"))
        layer.scales = stored(folder)[name.removesuffix("weight") + "scales"].float()
        assert torch.equal(values(q), layer.dequantize_weight().T)
        assert_near_original(q, original[name], 0.5)
    zeros = ours["model.layers.0.self_attn.o_proj.weight"].zero_points
    assert zeros is None if options["sym"] else (zeros == 0).any()
    assert_converts(tmp_path)


def test_gptqmodels_act_order_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="g_idx reorders its columns"):
        ragtile.load(gptqmodel(tmp_path, "llama", desc_act=True, act_group_aware=False))


@torch.no_grad()
def test_autoawq(tmp_path):
    model = new_model("llama", tmp_path / "in").float()
    writer = AutoAWQForCausalLM.from_pretrained(
        str(tmp_path / "in"), device_map="cpu", torch_dtype=torch.float32
    )
    settings = {"q_group_size": 64, "version": "GEMM", "modules_to_not_convert": ["o_proj"]}
    writer.quantize(new_tokenizer(tmp_path / "in"), settings, TOKENS.tolist(), max_calib_seq_len=64)
    writer.save_quantized(str(tmp_path / "out"))
    ours, tensors = load_quantized(tmp_path / "out"), stored(tmp_path / "out")
    assert len(ours) == WEIGHT_COUNTS["llama"] - 1
    for name, q in ours.items():
        tensors[name] = dequantize_gemm(*awq_parts(tensors, name), 4, 64).T
        assert torch.equal(values(q), tensors[name])
    # It moves scales between layers, so only the whole model can be compared.
    assert not model.load_state_dict(tensors, strict=False).missing_keys
    actual, expected = (each(TOKENS).logits for each in (from_pretrained(tmp_path / "out"), model))
    assert (actual - expected).norm() < 0.02 * expected.norm()
    assert_converts(tmp_path)
