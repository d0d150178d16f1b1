"""Each writer's names and layouts, in files built here. tests/writers runs the real writers."""

import json

import pytest
import ragtile
import torch
from checkpoints import assert_same_bytes, weight, write_json, write_model
from published import (
    FP8,
    GPT_OSS,
    MODELOPT,
    PER_ROW,
    PER_TENSOR,
    as_tensor,
    assert_decodes_to,
    compressed,
    marked,
    sample,
)
from ragtile._checkpoints.writers import compressed_tensors
from safetensors.torch import save_file

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
COMPRESSED_FP8 = compressed("float-quantized", type="float", num_bits=8)
MODELOPT_FP4 = MODELOPT | {"quant_method": "modelopt_fp4"}
SHAPE = (200, 288)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("name", "leading"), [("a.weight", ()), ("experts.gate_up_proj", (3,))])
@pytest.mark.parametrize(
    ("block", "scale_shape", "format"),
    [
        ((128, 128), (2, 3), "fp8_128x128"),
        ((1, 128), (200, 3), "fp8_1x128"),
        (PER_ROW, (200, 1), "fp8_1x128"),
        (PER_ROW, (200,), "fp8_1x128"),
        (PER_TENSOR, (1,), "fp8_1x128"),
        (PER_TENSOR, (), "fp8_1x128"),
        (PER_TENSOR, (1, 1), "fp8_1x128"),
    ],
)
def test_compressed_tensors_fp8(tmp_path, block, scale_shape, format, name, leading, dtype):
    w = sample((*leading, *SHAPE), 8, block, dtype)
    tensors = {name: w.data, f"{name}_scale": w.scales.reshape((*leading, *scale_shape))}
    loaded = ragtile.load(marked(tmp_path, COMPRESSED_FP8, tensors))
    assert loaded.keys() == {name}
    assert_decodes_to(loaded[name], format, w.values)
    assert loaded[name].scales.shape == w.scales.shape


@pytest.mark.parametrize("leading", [(), (1,), (3,)])
def test_compressed_tensors_with_a_format_for_each_layer(tmp_path, leading):
    shape = (*leading, *SHAPE)
    global_scale = 2.0 ** -torch.randint(1, 9, (*leading, 1, 1))
    schemes = {
        "fp8_128x128": ("float-quantized", 8, (128, 128), torch.bfloat16),
        "fp8_1x128": ("naive-quantized", 8, PER_ROW, torch.bfloat16),
        "mxfp8": ("mxfp8-quantized", 8, (1, 32), torch.uint8),
        "mxfp4": ("mxfp4-pack-quantized", 4, (1, 32), torch.uint8),
        "nvfp4": ("nvfp4-pack-quantized", 4, (1, 16), E4M3),
    }
    groups, tensors, expected = {"cache": {"targets": ["Attention"], "weights": None}}, {}, {}
    for format, (storage, bits, block, dtype) in schemes.items():
        w = sample(shape, bits, block, dtype, global_scale if format == "nvfp4" else 1.0)
        name = f"{format}.down_proj" if leading else f"{format}.weight"
        tensors |= {name + "_packed" * (bits == 4): w.data, f"{name}_scale": w.scales}
        if format == "nvfp4":
            tensors[f"{name}_global_scale"] = 1 / global_scale.flatten()
        size = block[1] if block[1] <= 32 else None
        weights = {"type": "float", "num_bits": bits, "group_size": size}
        targets = [format] if bits == 4 else [f"re:.*{format}$"]
        groups[format] = {"targets": targets, "format": storage, "weights": weights}
        expected[name] = format, w.values
    others = {"nvfp4.input_global_scale": weight(1), "attention.k_scale": weight(1)}
    marker = COMPRESSED_FP8 | {"format": "mixed-precision", "config_groups": groups}

    loaded = ragtile.load(marked(tmp_path, marker, tensors | others))

    assert loaded.keys() == expected.keys() | others.keys()
    for name, (format, decoded) in expected.items():
        assert_decodes_to(loaded[name], format, decoded)


@pytest.mark.parametrize(
    ("rows", "block", "format"),
    [
        (96, (128, 128), "fp8_1x128"),  # its two blocks look like those of 192 rows
        (192, (128, 128), "fp8_1x128"),
        (128, (128, 128), "fp8_128x128"),
        (96, PER_ROW, "fp8_1x128"),
        (96, PER_TENSOR, "fp8_1x128"),
    ],
)
def test_gate_and_up_that_were_quantized_apart_and_then_joined(tmp_path, rows, block, format):
    halves = [sample((3, rows, 256), 8, block, torch.float32) for _ in range(2)]
    data, scales, expected = (torch.cat(parts, 1) for parts in zip(*halves, strict=True))
    name = "experts.gate_up_proj.weight"
    tensors = {name: data, f"{name}_scale": scales[..., 0] if block == PER_TENSOR else scales}
    loaded = ragtile.load(marked(tmp_path, COMPRESSED_FP8, tensors))
    assert_decodes_to(loaded[name], format, expected)


def test_joined_nvfp4_halves_keep_their_own_global_scales(tmp_path):
    inverse = 2.0 ** torch.arange(6).view(3, 2)
    per_row = 1 / inverse.repeat_interleave(4, 1)[..., None]
    w, name = sample((3, 8, 32), 4, (1, 16), E4M3, per_row), "experts.gate_up_proj.weight"
    tensors = {f"{name}_packed": w.data, f"{name}_scale": w.scales, f"{name}_global_scale": inverse}
    marker = compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16)
    folder = marked(tmp_path, marker, tensors)
    loaded = ragtile.load(folder)[name]
    assert_decodes_to(loaded, "nvfp4", w.values)
    assert ragtile.load(folder, device="meta")[name].nbytes == loaded.nbytes

    for part, tensor in compressed_tensors.pack(name, loaded).items():
        assert_same_bytes(tensor, tensors[part])
    loaded.global_scale[0, 0] = 3
    with pytest.raises(ValueError, match="a global scale for each row, which compressed-tensors"):
        compressed_tensors.pack(name, loaded)


def test_modelopt_with_a_format_for_each_layer(tmp_path):
    schemes = {
        "FP8": ("fp8_1x128", 8, PER_TENSOR, torch.float32, ()),
        "FP8_PER_CHANNEL_PER_TOKEN": ("fp8_1x128", 8, PER_ROW, torch.float32, (200,)),
        "FP8_PB_WO": ("fp8_128x128", 8, (128, 128), torch.float32, (2, 1, 3, 1)),
        "MXFP8": ("mxfp8", 8, (1, 32), torch.uint8, (200, 9)),
        "W4A8_MXFP4_FP8": ("mxfp4", 4, (1, 32), torch.uint8, (200, 9)),
        "NVFP4": ("nvfp4", 4, (1, 16), E4M3, (200, 18)),
    }
    tensors, expected = {"NVFP4.weight_scale_2": torch.tensor(0.3)}, {}
    for layer, (format, bits, block, dtype, scale_shape) in schemes.items():
        w = sample(SHAPE, bits, block, dtype, 0.3 if format == "nvfp4" else 1.0)
        tensors[f"{layer}.weight"] = w.data
        tensors[f"{layer}.weight_scale"] = w.scales.reshape(scale_shape)
        expected[f"{layer}.weight"] = format, w.values
    layers = {layer: {"quant_algo": layer} for layer in schemes}
    marker = MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}

    loaded = ragtile.load(marked(tmp_path, marker, tensors))

    assert loaded.keys() == expected.keys()
    for name, (format, decoded) in expected.items():
        assert_decodes_to(loaded[name], format, decoded)


@pytest.mark.parametrize("marker", [{"quant_algo": "FP8"}, {}, None])
def test_older_modelopt_has_no_quant_method(tmp_path, marker):
    w = sample(SHAPE, 8, PER_TENSOR, torch.float32)
    tensors = {"a.weight": w.data, "a.weight_scale": w.scales[0, 0], "a.input_scale": weight(1)}
    config = None if marker is None else marker | {"quant_library": "modelopt"}
    folder = marked(tmp_path, config, tensors)
    if not marker:
        write_json(folder / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    assert_decodes_to(ragtile.load(folder)["a.weight"], "fp8_1x128", w.values)


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_modelopt_stores_llama_4s_experts_transposed(tmp_path, algorithm):
    name, shape = "experts.gate_up_proj", (3, 64, 64)
    if algorithm == "FP8":
        w, format = sample((3 * 64, 64), 8, PER_TENSOR, torch.float32), "fp8_1x128"
        tensors = {name: w.data.view(shape).mT, f"{name}_weight_scale": w.scales[0, 0]}
    else:
        w, format = sample(shape, 4, (1, 16), E4M3, 0.3), "nvfp4"
        tensors = {name: w.data.mT, f"{name}_weight_scale": w.scales.mT}
        tensors[f"{name}_weight_scale_2"] = torch.tensor(0.3)
    loaded = ragtile.load(marked(tmp_path, MODELOPT | {"quant_algo": algorithm}, tensors))
    assert loaded.keys() == {name}
    assert_decodes_to(loaded[name], format, w.values.view(shape))


@pytest.mark.parametrize("dtype", [E8M0, torch.uint8])
@pytest.mark.parametrize("suffix", ["scale", "weight_scale_inv"])
@pytest.mark.parametrize(("size", "format"), [(128, "fp8_128x128"), (32, "mxfp8")])
def test_deepseek_v4(tmp_path, size, format, suffix, dtype):
    dense, expert = sample(SHAPE, 8, (size, size), dtype), sample(SHAPE, 4, (1, 32), dtype)
    others = {"hc_attn_scale": weight(3), "norm.scale": weight(4), "norm.weight": weight(4)}
    tensors = {
        "attn.wkv.weight": dense.data,
        f"attn.wkv.{suffix}": dense.scales,
        "ffn.experts.0.w1.weight": expert.data.view(torch.int8),
        f"ffn.experts.0.w1.{suffix}": expert.scales,
    }
    marker = FP8 | {"weight_block_size": [size, size], "scale_fmt": "ue8m0"}
    loaded = ragtile.load(marked(tmp_path, marker, tensors | others))
    assert_decodes_to(loaded.pop("attn.wkv.weight"), format, dense.values)
    assert_decodes_to(loaded.pop("ffn.experts.0.w1.weight"), "mxfp4", expert.values)
    assert loaded.keys() == others.keys()
    for name, tensor in others.items():
        assert_same_bytes(loaded[name], tensor)


@pytest.mark.parametrize("suffix", ["weight_scale", "weight_scale_inv", "qscale_weight"])
def test_the_fp8_marker_with_one_scale_for_each_matrix(tmp_path, suffix):
    w = sample(SHAPE, 8, PER_TENSOR, torch.bfloat16)
    tensors = {"a.weight": w.data, f"a.{suffix}": w.scales[0, 0]}
    (loaded,) = ragtile.load(marked(tmp_path, {"quant_method": "fp8"}, tensors)).values()
    assert_decodes_to(loaded, "fp8_1x128", w.values)


@pytest.mark.parametrize("marker", [FP8, MODELOPT, COMPRESSED_FP8, GPT_OSS, MODELOPT_FP4])
def test_any_marker_serves_every_writers_names(tmp_path, marker):
    blocks = sample(SHAPE, 8, (128, 128), torch.float32)
    mxfp8, mxfp4 = (sample(SHAPE, bits, (1, 32), torch.uint8) for bits in (8, 4))
    nvfp4, quarter = sample(SHAPE, 4, (1, 16), E4M3, 0.25), torch.tensor(0.25)
    weights = [
        ("fp8_128x128", blocks, {"weight": blocks.data, "weight_scale_inv": blocks.scales}),
        ("fp8_128x128", blocks, {"weight": blocks.data, "scale": blocks.scales}),
        ("mxfp8", mxfp8, {"weight": mxfp8.data, "weight_scale_inv": mxfp8.scales}),
        ("mxfp4", mxfp4, {"weight": mxfp4.data.view(torch.int8), "scale": mxfp4.scales}),
        ("mxfp4", mxfp4, {"weight_packed": mxfp4.data, "weight_scale": mxfp4.scales}),
        ("nvfp4", nvfp4, {"weight": nvfp4.data, "weight_scale_2": quarter}),
        ("nvfp4", nvfp4, {"weight_packed": nvfp4.data, "weight_global_scale": 1 / quarter}),
    ]
    tensors = {f"l{n}.weight_scale": nvfp4.scales.clone() for n in (5, 6)}
    for n, (*_, parts) in enumerate(weights):
        tensors |= {f"l{n}.{part}": tensor.clone() for part, tensor in parts.items()}
    loaded = ragtile.load(marked(tmp_path, marker, tensors))
    for actual, (format, w, _) in zip(loaded.values(), weights, strict=True):
        assert_decodes_to(actual, format, w.values)


@pytest.mark.parametrize("block", [PER_TENSOR, (256, 256), (128, 128), PER_ROW])
def test_a_table_in_shards_has_its_scales_under_its_own_name(tmp_path, block):
    count = 11  # shard_10 sorts before shard_2
    w = sample((count * 256, 256), 8, block, torch.bfloat16)
    tensors = {f"table.shard_{n}.weight": own.clone() for n, own in enumerate(w.data.chunk(count))}
    scale = {"table.weight_scale": w.scales.squeeze(1)}
    loaded = ragtile.load(marked(tmp_path, FP8, tensors | scale))
    format = "fp8_128x128" if block == (128, 128) else "fp8_1x128"
    assert loaded.keys() == tensors.keys()
    for name, expected in zip(tensors, w.values.chunk(count), strict=True):
        assert_decodes_to(loaded[name], format, expected)


def fused(folder, layer, heights, block, **settings):
    """Returns what `load` gives, and the right values."""
    pieces = [sample((rows, 256), 8, block, torch.float32) for rows in heights]
    data, scales, expected = map(torch.cat, zip(*pieces, strict=True))
    scales = scales.flatten() if block == PER_TENSOR else scales
    tensors = {f"{layer}.weight": data, f"{layer}.weight_scale_inv": scales}
    config = {"quantization_config": FP8, "text_config": settings}
    (loaded,) = ragtile.load(write_model(folder / "model", tensors, config=config)).values()
    return loaded, expected


def heads(count, groups, size, **others):
    return {"num_attention_heads": count, "num_key_value_heads": groups, "head_dim": size} | others


@pytest.mark.parametrize(
    ("layer", "heights", "block", "settings"),
    [
        ("qkv_proj", [704] * 2, (128, 128), heads(4, 2, 192, v_head_dim=128)),
        ("qkv_proj", [240] * 2, (128, 128), heads(2, 2, 80, model_type="mimo_v2")),
        ("qkv_proj", [480], (128, 128), heads(2, 2, 80)),
        ("qkv_proj", [192, 64, 64], (128, 128), heads(3, 1, 64)),
        ("qkv_proj", [192, 64, 64], PER_TENSOR, heads(3, 1, 64)),
        ("gate_up_proj", [192] * 2, (128, 128), {}),
        ("gate_up_proj", [192] * 2, PER_TENSOR, {}),
        ("gate_up_proj", [192], (128, 128), {}),
    ],
)
def test_a_fused_layer_whose_pieces_were_quantized_alone(tmp_path, layer, heights, block, settings):
    loaded, expected = fused(tmp_path, layer, heights, block, **settings)
    assert_decodes_to(loaded, "fp8_1x128" if len(heights) > 1 else "fp8_128x128", expected)


def test_pieces_are_not_guessed(tmp_path):
    with pytest.raises(ValueError, match=r"fit pieces of \[144, 144\] or \[192, 48, 48\] rows"):
        fused(tmp_path, "qkv_proj", [144] * 2, (128, 128), **heads(8, 2, 24))


@pytest.mark.parametrize(
    ("format", "bits", "block", "dtype"),
    [
        ("nvfp4", 4, (1, 16), E4M3),
        ("mxfp4", 4, (1, 32), torch.uint8),
        ("fp8_1x128", 8, PER_TENSOR, torch.float32),
        ("fp8_128x128", 8, (128, 128), torch.float32),
    ],
)
def test_modelopt_stores_other_models_stacks_as_they_are(tmp_path, format, bits, block, dtype):
    tensors, expected = {}, {}
    for stack, shape in {"gate_up": (3, 256, 256), "down": (3, 256, 128)}.items():
        name, global_scale = f"experts.{stack}_proj", 2.0 ** -torch.arange(3.0)
        w = sample(shape, bits, block, dtype, global_scale[:, None, None] if dtype == E4M3 else 1)
        tensors |= {name: w.data, f"{name}_weight_scale": w.scales}
        tensors |= {f"{name}_weight_scale_2": global_scale} if dtype == E4M3 else {}
        expected[name] = w.values
    loaded = ragtile.load(marked(tmp_path, MODELOPT, tensors))
    for name, decoded in expected.items():
        assert_decodes_to(loaded[name], format, decoded)


@pytest.mark.parametrize("listed", ["", "model.diffusion_model.", "diffusion_model."])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "net."])
def test_comfyuis_header_and_tensors_may_differ_in_their_prefix(tmp_path, prefix, listed):
    w, path = sample(SHAPE, 8, PER_TENSOR, torch.float32), tmp_path / "model.safetensors"
    tensors = {f"{prefix}a.weight": w.data, f"{prefix}a.weight_scale": w.scales[0, 0]}
    layers = {f"{listed}a": {"format": "float8_e4m3fn"}, "absent": {"format": "int8_tensorwise"}}
    save_file(tensors, path, {"_quantization_metadata": json.dumps({"layers": layers})})
    loaded = ragtile.load(path)
    assert loaded.keys() == {f"{prefix}a.weight"}
    assert_decodes_to(loaded[f"{prefix}a.weight"], "fp8_128x128", w.values)


def test_comfyuis_stack_of_fp8_stored_as_bytes(tmp_path):
    w = sample((3, *SHAPE), 8, PER_TENSOR, torch.float32)
    tensors = {"a.weight": w.data.view(torch.uint8), "a.weight_scale": w.scales.flatten()}
    tensors["a.comfy_quant"] = as_tensor({"format": "float8_e4m3fn", "num_experts": 3})
    (loaded,) = ragtile.load(write_model(tmp_path / "model", tensors)).values()
    assert_decodes_to(loaded, "fp8_128x128", w.values)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_comfyuis_older_scaled_fp8(tmp_path, prefix):
    weights = {prefix + layer: sample(SHAPE, 8, PER_TENSOR, torch.float32) for layer in "ab"}
    tensors = {f"{prefix}scaled_fp8": torch.empty(0, dtype=E4M3)}
    for layer, w in weights.items():
        tensors |= {f"{layer}.weight": w.data, f"{layer}.scale_weight": w.scales[0, 0]}
    loaded = ragtile.load(write_model(tmp_path / "model", tensors))
    assert loaded.keys() == {f"{layer}.weight" for layer in weights}
    for layer, w in weights.items():
        assert_decodes_to(loaded[f"{layer}.weight"], "fp8_128x128", w.values)
