"""INT4 from each writer loads to exactly its values. tests/writers runs the writers themselves."""

import pytest
import ragtile
import torch
from checkpoints import quantized_names, weight, write_json, write_model
from int4_writers import WRITERS, int4_group, marker_of, random_int4, tensors_of
from published import assert_decodes_to, marked, sample
from ragtile.checkpoints import int4_packing, unpack_int4_codes, unpack_int4_zero_points

LAYOUTS = ["compressed-tensors", "awq", "gptqmodel"]


def loaded(folder, marker, tensors):
    """Also checks the header, which `from_pretrained` builds its layers from."""
    path = marked(folder, marker, tensors)
    result, headers = ragtile.load(path), ragtile.load(path, device="meta")
    for name in quantized_names(result):
        kinds = (
            (q.format, q.shape, q.scales.shape, q.scales.dtype, q.zero_points is None)
            for q in (result[name], headers[name])
        )
        assert next(kinds) == next(kinds)
    return result


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_each_writers_values(tmp_path, writer, symmetric):
    q, bias = random_int4((48, 256), 64, symmetric), weight(48)
    assert symmetric or (q.zeros == 0).any()
    tensors = tensors_of(writer, "a", q) | {"a.bias": bias, "b.weight": weight(8, 8)}
    result = loaded(tmp_path, marker_of(writer, 64, symmetric), tensors)
    assert list(result) == ["a.bias", "a.weight", "b.weight"]
    assert_decodes_to(result["a.weight"], "int4_g64", q.values)
    assert (result["a.weight"].zero_points is None) == symmetric
    assert torch.equal(result["a.bias"], bias)


@pytest.mark.parametrize(
    ("shape", "size", "dtype", "format"),
    [
        ((16, 512), 256, torch.bfloat16, "int4_g128"),
        ((16, 320), -1, torch.float32, "int4_g128"),
        ((16, 192), 96, torch.float16, "int4_g32"),
        ((16, 480), 160, torch.float16, "int4_g32"),
        ((16, 448), 192, torch.float16, "int4_g64"),
        ((16, 320), 128, torch.float16, "int4_g128"),
        ((8, 64), 128, torch.float16, "int4_g128"),
        ((13, 75), 32, torch.float16, "int4_g32"),
        ((1, 8), 32, torch.float16, "int4_g32"),
        ((3, 24, 96), 32, torch.bfloat16, "int4_g32"),
    ],
)
@pytest.mark.parametrize("writer", LAYOUTS)
def test_any_shape_and_groups(tmp_path, writer, shape, size, dtype, format):
    q = random_int4(shape, size, dtype=dtype)
    ours = loaded(tmp_path, marker_of(writer, size), tensors_of(writer, "a", q))["a.weight"]
    assert_decodes_to(ours, format, q.values)
    assert ours.scales.dtype == dtype


@pytest.mark.parametrize("writer", WRITERS)
def test_an_engine_can_unpack_one_tensor_at_a_time(writer, device):
    q, packing = random_int4((2, 16, 64)), int4_packing(marker_of(writer))
    tensors = {name[2:]: part.to(device) for name, part in tensors_of(writer, "a", q).items()}
    data = unpack_int4_codes(tensors.get("qweight", tensors.get("weight_packed")), packing)
    zeros = unpack_int4_zero_points(
        tensors.get("qzeros", tensors.get("weight_zero_point")), packing
    )
    assert torch.equal(data.cpu(), (q.codes[..., ::2] + 16 * q.codes[..., 1::2]).byte())
    assert torch.equal(zeros.cpu(), q.zeros.byte())


@pytest.mark.parametrize(
    ("writer", "in_config", "file", "settings"),
    [
        ("autogptq", None, "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": True}),
        ("autogptq", None, "quantize_config.json", {"bits": "4", "group_size": 64.0}),
        ("awq", None, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("awq", None, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True}),
        ("auto_round", None, "quantization_config.json", marker_of("auto_round", 64)),
        ("gptq_v2", marker_of("autogptq", 64), "quantize_config.json", {"format": "gptq_v2"}),
        (
            "autogptq",
            marker_of("autogptq", 64),
            "quantization_config.json",
            marker_of("auto_round"),
        ),
        ("awq", marker_of("awq", 64), "quant_config.json", {"version": "GEMM", "w_bit": 4}),
    ],
)
def test_a_marker_in_a_file_of_its_own(tmp_path, writer, in_config, file, settings):
    q = random_int4((16, 128), 64)
    folder = marked(tmp_path, in_config, tensors_of(writer, "a", q))
    write_json(folder / file, settings)
    assert_decodes_to(ragtile.load(folder)["a.weight"], "int4_g64", q.values)


def test_such_a_file_means_nothing_beside_other_weights(tmp_path):
    folder = write_model(tmp_path / "model", {"a.weight": weight(8, 32)})
    write_json(folder / "quantize_config.json", marker_of("autogptq") | {"format": "marlin"})
    assert list(ragtile.load(folder)) == ["a.weight"]


@pytest.mark.parametrize(
    ("writer", "overrides"),
    [
        (
            "gptqmodel",
            {"dynamic": {"-:.*attn": {}, r"+:.*\.1\..*": {"group_size": 96}, ".*1": {"bits": 8}}},
        ),
        ("auto_round", {"extra_config": {"l.1.up": {"group_size": 96}, "l.attn": {"bits": 16}}}),
        ("auto_round", {"extra_config": {r"\.1\.": {"group_size": 96, "sym": False}}}),
        (
            "auto_round",
            {
                "bits": 8,
                "extra_config": {"l.0": {"bits": 4}, ".*1.*": {"bits": 4, "group_size": 96}},
            },
        ),
    ],
)
def test_a_layer_may_have_settings_of_its_own(tmp_path, writer, overrides):
    # The two have scales of one shape, so only the marker tells them apart.
    usual, own = random_int4((8, 192), 128), random_int4((8, 192), 96)
    tensors = tensors_of(writer, "l.0.up", usual) | tensors_of(writer, "l.1.up", own)
    tensors["l.attn.weight"] = weight(8, 192)
    result = loaded(tmp_path, marker_of(writer, 128) | overrides, tensors)
    assert_decodes_to(result["l.0.up.weight"], "int4_g128", usual.values)
    assert_decodes_to(result["l.1.up.weight"], "int4_g32", own.values)
    assert torch.equal(result["l.attn.weight"], tensors["l.attn.weight"])


def test_settings_under_the_layers_name_in_the_model(tmp_path):
    q, own = random_int4((8, 256), 32), {"extra_config": {"model.text.up": {"group_size": 32}}}
    tensors = tensors_of("auto_round", "text.model.up", q)
    result = loaded(tmp_path, marker_of("auto_round", 128) | own, tensors)
    assert_decodes_to(result["text.model.up.weight"], "int4_g32", q.values)


def test_kimis_experts_beside_other_schemes(tmp_path):
    """Its marker is the language model's, and its shapes are int32."""
    expert, dense = random_int4((16, 64), 32, True, torch.bfloat16), random_int4((16, 128), 128)
    fp8 = sample((16, 128), 8, (128, 128), torch.float32)
    tensors = tensors_of("compressed-tensors", "l.experts.0.up_proj", expert)
    tensors["l.experts.0.up_proj.weight_shape"] = torch.tensor([16, 64], dtype=torch.int32)
    tensors |= tensors_of("compressed-tensors", "l.renamed", dense)
    tensors |= {"l.attn.weight": fp8.data, "l.attn.weight_scale": fp8.scales}
    blocks = {"type": "float", "num_bits": 8, "block_structure": [128, 128]}
    groups = {
        "a": int4_group(32, True, ["re:.*experts.*"], actorder="weight"),
        "b": int4_group(128, False, ["l.dense"], actorder="static"),
        "c": {"targets": ["re:.*attn"], "format": "float-quantized", "weights": blocks},
    }
    marker = marker_of("compressed-tensors") | {"config_groups": groups}
    config = {"text_config": {"quantization_config": marker}}
    result = ragtile.load(write_model(tmp_path / "model", tensors, config=config))
    assert len(result) == 3
    assert_decodes_to(result["l.experts.0.up_proj.weight"], "int4_g32", expert.values)
    assert_decodes_to(result["l.renamed.weight"], "int4_g128", dense.values)
    assert_decodes_to(result["l.attn.weight"], "fp8_128x128", fp8.values)


@pytest.mark.parametrize("symmetric", [False, True])
def test_what_older_compressed_tensors_stored(tmp_path, symmetric):
    q = random_int4((16, 64), 32, symmetric)
    tensors = tensors_of("compressed-tensors", "a", q)
    tensors["a.weight_zero_point"] = (q.zeros - 8).char()
    tensors["a.weight_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    result = loaded(tmp_path, marker_of("compressed-tensors", 32, symmetric), tensors)
    assert list(result) == ["a.weight"]
    assert_decodes_to(result["a.weight"], "int4_g32", q.values)
    assert (result["a.weight"].zero_points is None) == symmetric


def test_one_scale_for_a_whole_matrix(tmp_path):
    q = random_int4((16, 256), -1, symmetric=True)
    q.scales.fill_(0.25)
    tensors = tensors_of("compressed-tensors", "a", q) | {"a.weight_scale": q.scales[0].clone()}
    groups = {"config_groups": {"a": int4_group(-1, True, strategy="tensor")}}
    ours = loaded(tmp_path, marker_of("compressed-tensors") | groups, tensors)["a.weight"]
    assert_decodes_to(ours, "int4_g128", q.values)


@pytest.mark.parametrize("writer", ["awq", "autogptq", "gptqmodel", "gptq_v2"])
@pytest.mark.parametrize("rows", [16, 12])
def test_layers_that_are_stored_alike_keep_their_own_symmetry(tmp_path, writer, rows):
    layers = {f"l{i}": random_int4((rows, 64), symmetric=i % 2 == 1) for i in range(6)}
    layers["l5"].zeros[-1, -1] = 7
    tensors = {k: t for name, q in layers.items() for k, t in tensors_of(writer, name, q).items()}
    result = loaded(tmp_path, marker_of(writer), tensors)
    for name, q in layers.items():
        assert torch.equal(ragtile.dequantize(result[f"{name}.weight"], torch.float32), q.values)
        assert (result[f"{name}.weight"].zero_points is None) == (name in ("l1", "l3"))
