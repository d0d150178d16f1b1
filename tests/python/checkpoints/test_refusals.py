"""What `load` cannot read is refused by its name, and what only looks quantized is loaded."""

import json

import pytest
import ragtile
import torch
from checkpoints import FORMATS, assert_same_bytes, convert, quantized_names, weight, write_model
from published import FP8, MODELOPT, as_tensor, compressed, marked
from safetensors.torch import save_file

FLOAT, ONE = torch.ones(4, 32), torch.ones(())
E4M3, BYTES, INT8, INT32 = FLOAT.to(torch.float8_e4m3fn), FLOAT.byte(), FLOAT.char(), FLOAT.int()
SCALED_FP8 = {"a.weight": E4M3, "a.weight_scale": ONE}
GPTQ = {"a.qweight": INT32, "a.qzeros": INT32, "a.scales": FLOAT}
NF4 = {"a.weight": BYTES, "a.weight.absmax": ONE, "a.weight.quant_map": ONE}
NF4_STATE = {"a.weight.quant_state.bitsandbytes__nf4": BYTES}
MIXED = MODELOPT | {"quant_algo": "MIXED_PRECISION"}


def compressed_fp8(storage="float-quantized", **weights):
    return compressed(storage, **{"type": "float", "num_bits": 8} | weights)


def comfyui(format):
    return SCALED_FP8 | {"a.comfy_quant": as_tensor({"format": format})}


def assert_refused(folder, marker, tensors, message):
    with pytest.raises(ValueError, match=message):
        ragtile.load(marked(folder, marker, {name: t.clone() for name, t in tensors.items()}))


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "no marker says how to read it"),
        ({"quant_method": "quark"}, "weights quantized by quark"),
        ({"quant_method": ["fp8"]}, r"quant_method is \['fp8'\]"),
        ({"bits": 4}, "quantization_config, but no quant_method"),
        (FP8 | {"weight_block_size": [64, 64]}, r"weight_block_size is \[64, 64\]"),
        (compressed("int-quantized", type="int", num_bits=4), "INT4 .*'int-quantized'"),
        (compressed("int-quantized", type="int", num_bits=8), "INT8 weights"),
        (compressed_fp8(num_bits=6), "FP6 weights"),
        (compressed_fp8(group_size=64), "FP8 weights in groups of 64"),
        (compressed_fp8(block_structure=[96, 96]), r"in blocks of \[96, 96\]"),
        (compressed_fp8(symmetric=False), "zero points"),
        (compressed_fp8("dense"), "saved uncompressed"),
        (compressed_fp8("marlin-24"), "unknown packing.*'marlin-24'"),
        (compressed_fp8() | {"transform_config": {"a": 1}}, "rotated .*transform_config is set"),
        (compressed_fp8() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse weights"),
        (MODELOPT | {"quant_algo": "W4A16_AWQ"}, "INT4 weights from ModelOpt.*'W4A16_AWQ'"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "smoothed weights"),
        (MODELOPT | {"quant_algo": "Q4_K"}, "Q4_K weights"),
        (MODELOPT | {"group_size": 32}, "NVFP4 weights in groups of 32"),
        (MIXED | {"quantized_layers": {"a": {"quant_algo": "W8A16"}}}, "INT8 weights"),
    ],
)
def test_a_marker_names_what_is_refused(tmp_path, marker, message):
    assert_refused(tmp_path, marker, SCALED_FP8, message)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (GPTQ, r"INT4 .* GPTQ or AWQ.* a\.q"),
        ({"a.weight_packed": INT32, "a.weight_scale": ONE}, "INT4 .* pack-quantized"),
        (NF4 | NF4_STATE, "has NF4 weights from bitsandbytes"),
        (NF4 | NF4_STATE | {"a.weight": FLOAT}, "has NF4 weights"),  # stored as floats for FSDP
        (NF4, r"NF4 or FP4 .* a\.weight\.absmax"),
        (NF4 | {"a.weight.quant_state.bitsandbytes__fp4": BYTES}, "has FP4 weights"),
        ({"a.weight": INT8, "a.SCB": ONE}, "INT8 weights from bitsandbytes"),
        ({"a.weight": INT8, "a.weight_scale": ONE}, "stored as INT8, but no marker"),
        ({"a.weight": FLOAT.to(torch.uint32), "a.scales": ONE}, "from MLX"),
        ({"a.W_q": BYTES, "a.scale": ONE}, "from HQQ"),
        ({"a.trellis": FLOAT.short(), "a.suh": ONE}, "from ExLlama"),
        ({"a._weight_qdata": E4M3, "a._weight_scale": ONE}, "from torchao"),
        ({"a.codes": INT8, "a.codebooks": FLOAT}, "from AQLM"),
        ({"a.weight._data": INT8, "a.weight._scale": ONE}, "from Quanto"),
        ({"a.qweight": INT8, "a.wscales": ONE}, "SVDQuant"),
        ({"a.weight": E4M3, "a.qscale_weight": ONE}, r"Mistral with no marker.* a\.qscale_weight"),
        ({"a.weight": E4M3, "a.scale": ONE}, r"a\.scale in .* no marker"),
        ({"a.weight": E4M3, "a.scale_weight": ONE}, r"a\.scale_weight in .* no marker"),
        ({"experts.w": E4M3, "experts.w_scale": ONE}, r"experts\.w_scale in .* no marker"),
        ({"experts.w_packed": BYTES, "experts.w_scale": BYTES}, "no marker"),
        ({"mlp1_weight.blocks": BYTES, "mlp1_weight.scales": BYTES}, "no marker"),
        ({"down_proj_blocks": BYTES, "down_proj_scales": BYTES}, "no marker"),
        (comfyui("float8_e4m3fn") | {"a.pre_quant_scale": ONE}, r"smoothed .* a\.pre_quant_scale"),
        (comfyui("int8_tensorwise"), "INT8 weights"),
        (comfyui("convrot_w4a4"), "rotated INT4"),
        (comfyui("float8_e5m2"), "E5M2"),
        (comfyui("int3"), "format is 'int3'"),
        ({"a.weight": FLOAT, "a.comfy_quant": as_tensor({"format": "turned"})}, "is 'turned'"),
    ],
)
def test_tensors_name_what_is_refused(tmp_path, tensors, message):
    assert_refused(tmp_path, None, tensors, message)


@pytest.mark.parametrize(
    ("marker", "tensors", "message"),
    [
        ({"quant_method": "bitsandbytes"}, NF4 | NF4_STATE, "has NF4 weights"),
        (MODELOPT, SCALED_FP8 | {"a.pre_quant_scale": ONE}, "smoothed weights"),
        (FP8, GPTQ, "GPTQ or AWQ"),
        (FP8, {"a.weight": E4M3}, r"lacks a scale of the quantized a\.weight"),
        (FP8, {"experts.down_proj": E4M3[None]}, "lacks a scale"),
        (FP8 | {"expert_dtype": "fp4"}, {"ffn.experts.0.w1.weight": INT8}, "lacks a scale"),
        (FP8, {"a.weight": INT8, "a.scale": ONE}, r"its scale is torch\.float32"),
        (FP8, {"a.weight": E4M3, "a.weight_scale_inv": FLOAT}, "needs one for each matrix or row"),
        (compressed_fp8(), SCALED_FP8 | {"a.weight": FLOAT}, r"its data is torch\.float32"),
        (compressed_fp8(), SCALED_FP8 | {"a.weight": E4M3[None, None]}, "not a matrix or a stack"),
        (compressed_fp8(), SCALED_FP8 | {"a.weight_zero_point": ONE}, "zero points"),
        (compressed_fp8(), SCALED_FP8 | {"a.weight_g_idx": INT32}, "reordered columns"),
        (compressed_fp8(), SCALED_FP8 | {"a.weight_global_scale": ONE}, "global_scale in"),
        (compressed_fp8(), {"a.weight_packed": BYTES}, r"a\.weight_packed in"),
        (MODELOPT, {"up_proj": E4M3[None], "up_proj_weight_scale": BYTES}, "MXFP8, MXFP4 or"),
    ],
)
def test_a_marker_does_not_hide_other_tensors(tmp_path, marker, tensors, message):
    assert_refused(tmp_path, marker, tensors, message)


@pytest.mark.parametrize("with_comfyui_marker", [False, True])
def test_modelopts_single_file_does_not_say_whether_it_is_swizzled(tmp_path, with_comfyui_marker):
    q, path = ragtile.quantize(weight(128, 64), "nvfp4"), tmp_path / "model.safetensors"
    header = {"quantization_config": json.dumps(MODELOPT | {"producer": {"name": "modelopt"}})}
    if with_comfyui_marker:
        header["_quantization_metadata"] = json.dumps({"layers": {"a": {"format": "nvfp4"}}})
    tensors = {"a.weight": q.data, "a.weight_scale": q.scales, "a.weight_scale_2": q.global_scale}
    save_file(tensors, path, header)
    with pytest.raises(ValueError, match="NVFP4 scales in an unknown order"):
        ragtile.load(path)


def look_alikes():
    return {
        "logit": weight(4, 128),
        "logit_scale": torch.tensor(2.0),
        "mask.weight": torch.randint(256, (4, 128)).byte(),
        "signs.weight": torch.randint(2, (4, 128)).char(),
        "gate_weight": weight(4),
        "gate_weight_scale": weight(4),
        "norm.weight": weight(4),
        "norm.scale": weight(4),
        "attention.W_q": weight(4, 128),
        "observer.absmax": weight(4),
        "audio.codebooks": weight(2, 4, 4),
    }


def assert_kept(loaded, tensors):
    for name, tensor in tensors.items():
        assert loaded[name].dtype == tensor.dtype
        assert_same_bytes(loaded[name], tensor)


def test_tensors_that_only_look_quantized_are_loaded(tmp_path):
    tensors = look_alikes() | {"cast.weight": E4M3}
    tensors |= {"table": weight(4, 4).double(), "table_scale": weight(4).double()}
    assert_kept(ragtile.load(marked(tmp_path, None, tensors)), tensors)


@pytest.mark.parametrize("options", [*FORMATS, "nvfp4 --target comfyui"])
def test_they_are_loaded_from_a_converted_file_too(tmp_path, options):
    tensors = look_alikes()
    del tensors["gate_weight_scale"]
    source = write_model(tmp_path / "in", tensors | {"a.weight": weight(4, 128)})
    convert(source, tmp_path / "out", options)
    loaded = ragtile.load(tmp_path / "out")
    assert quantized_names(loaded) == {"a.weight"}
    assert_kept(loaded, tensors)


def test_a_quantized_matrix_may_have_an_unrelated_scale_beside_it(tmp_path):
    tensors = {"logit": E4M3, "logit_scale_inv": torch.full((1, 1), 3.0), "logit_scale": ONE}
    loaded = ragtile.load(marked(tmp_path, FP8, tensors))
    assert torch.equal(ragtile.dequantize(loaded["logit"], torch.float32), 3 * FLOAT)
    assert loaded["logit_scale"] == 1
