"""INT4 that cannot be read, or whose parts disagree, is refused by name."""

import pytest
import ragtile
import torch
from checkpoints import write_json
from int4_writers import int4_group, marker_of, random_int4, tensors_of
from published import marked

COMPRESSED = "compressed-tensors"
NEXT_STEP = "convert the unquantized model with `ragtile quantize`"


def groups(**changes):
    return {"config_groups": {"group_0": int4_group(**changes)}}


def refusal(folder, writer, marker=None, change=lambda tensors: None, symmetric=False):
    tensors = tensors_of(writer, "a", random_int4((16, 128), symmetric=symmetric))
    change(tensors)
    path = marked(folder, marker_of(writer, 32, symmetric) | (marker or {}), tensors)
    with pytest.raises(ValueError, match="model") as raised:
        ragtile.load(path, device="meta")
    return str(raised.value)


W4A8 = int4_group() | {"input_activations": {"num_bits": 8, "type": "int"}}


@pytest.mark.parametrize(
    ("writer", "marker", "name"),
    [
        *(("autogptq", {"bits": bits}, f"INT{bits} weights from GPTQ") for bits in (2, 3, 8)),
        ("autogptq", {"group_size": 16}, "INT4 weights in groups of 16 from GPTQ"),
        ("autogptq", {"checkpoint_format": "marlin"}, "GPTQ in the packing 'marlin'"),
        ("autogptq", {"is_marlin_format": True}, "GPTQ in the packing 'marlin'"),
        ("gptqmodel", {"format": "bitblas"}, "GPTQ in the packing 'bitblas'"),
        ("gptqmodel", {"rotation": "hadamard"}, "rotated weights from GPTQ"),
        ("gptqmodel", {"activation": {"mode": "w4afp8"}}, "for quantized activations"),
        ("gptqmodel", {"dynamic": {"+:a": {"bits": 8}}}, "INT8 weights from GPTQ"),
        ("autogptq", {"quant_method": "paroquant"}, "quantized by paroquant"),
        ("awq", {"version": "GEMV"}, "AWQ in the packing 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "AWQ in the packing 'llm-awq'"),
        ("auto_round", {"packing_format": "auto_round:mlx"}, "in the packing 'auto_round:mlx'"),
        ("auto_round", {"act_bits": 8}, "INT4 weights for quantized activations from AutoRound"),
        ("auto_round", {"data_type": "mx_int"}, "4-bit weights of type 'mx_int'"),
        ("auto_round", {"extra_config": {"a": {"bits": 2}}}, "INT2 weights from AutoRound"),
        ("auto_round", {"rotation_config": {"block_size": 32}}, "rotated weights from AutoRound"),
        (COMPRESSED, groups(num_bits=8), "INT8 weights"),
        (COMPRESSED, groups(size=48), "INT4 weights in groups of 48"),
        (COMPRESSED, groups(block_structure=[16, 32]), "INT4 weights in blocks of [16, 32]"),
        (COMPRESSED, {"config_groups": {"a": W4A8}}, "quantized activations, W4A8"),
        (COMPRESSED, {"format": "marlin-24"}, "INT4 weights in another packing"),
    ],
)
def test_a_marker_names_what_is_refused(tmp_path, writer, marker, name):
    message = refusal(tmp_path, writer, marker)
    assert name in message
    assert NEXT_STEP in message


@pytest.mark.parametrize(("writer", "name"), [("autogptq", "g_idx"), (COMPRESSED, "weight_g_idx")])
def test_reordered_columns(tmp_path, writer, name):
    index = {f"a.{name}": torch.randperm(128).int() // 32}
    message = refusal(tmp_path, writer, change=lambda tensors: tensors.update(index))
    assert f"a.{name} reorders its columns" in message
    assert NEXT_STEP in message


def test_awqs_scaled_activation(tmp_path):
    scales = {"mlp.act.scales": torch.rand(16)}
    assert "smoothed weights from AWQ" in refusal(
        tmp_path, "awq", change=lambda t: t.update(scales)
    )


def test_an_unknown_part(tmp_path):
    message = refusal(tmp_path, "awq", change=lambda t: t.update({"a.theta": torch.rand(8)}))
    assert "is a part of the quantized a.weight" in message


PARTS = [
    *(("gptqmodel", part) for part in ("qweight", "qzeros", "scales", "g_idx")),
    *(("awq", part) for part in ("qweight", "qzeros", "scales")),
    *((COMPRESSED, f"weight_{part}") for part in ("packed", "scale", "zero_point")),
]


@pytest.mark.parametrize(("writer", "part"), PARTS)
def test_a_missing_part(tmp_path, writer, part):
    marker = {"desc_act": True, "sym": True}
    message = refusal(tmp_path, writer, marker, lambda tensors: tensors.pop(f"a.{part}"))
    assert f"lacks 'a.{part}'" in message


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize(("writer", "part"), [*PARTS, (COMPRESSED, "weight_shape")])
def test_a_truncated_part(tmp_path, writer, part, dim):
    def truncate(tensors):
        tensors[f"a.{part}"] = tensors[f"a.{part}"].chunk(2, dim)[0]

    assert "cannot be read: a." in refusal(tmp_path, writer, change=truncate)


@pytest.mark.parametrize(
    ("writer", "marker", "expected"),
    [
        ("awq", {"quant_method": "gptq", "version": None}, "a.qweight has shape [128, 2]"),
        ("autogptq", {"quant_method": "awq"}, "a.qweight has shape [16, 16]"),
        ("autogptq", {"group_size": 64}, "the marker's group_size is 64"),
        ("autogptq", {"checkpoint_format": "gptq_v2"}, "all of a.qzeros decode to 7"),
        ("gptq_v2", {"checkpoint_format": "gptq"}, "all of a.qzeros decode to 9"),
        (COMPRESSED, {"config_groups": {}}, "no scheme for INT4"),
    ],
)
def test_a_marker_that_does_not_fit_its_tensors(tmp_path, writer, marker, expected):
    assert expected in refusal(tmp_path, writer, marker, symmetric=True)


def test_words_of_another_size(tmp_path):
    def narrow(tensors):
        tensors["a.qweight"] = tensors["a.qweight"].short()

    assert "a.qweight is torch.int16" in refusal(tmp_path, "gptqmodel", change=narrow)


def test_two_markers_that_disagree(tmp_path):
    tensors = tensors_of("gptq_v2", "a", random_int4((16, 128)))
    folder = marked(tmp_path, marker_of("gptq_v2"), tensors)
    write_json(folder / "quantize_config.json", {"checkpoint_format": "gptq"})
    with pytest.raises(
        ValueError, match=r"'gptq_v2' in quantization_config, but 'gptq' in .*\.json"
    ):
        ragtile.load(folder)


@pytest.mark.parametrize(
    ("writer", "part", "change", "cause"),
    [
        ("gptq_v2", "g_idx", lambda index: index.flip(0), "b.g_idx reorders its columns"),
        ("gptq_v2", "qzeros", torch.zeros_like, "all of b.qzeros decode to 0"),
        (COMPRESSED, "weight_shape", lambda shape: shape * 2, "b.weight_packed has shape"),
    ],
)
def test_a_layer_is_checked_though_one_like_it_is_sound(tmp_path, writer, part, change, cause):
    def add_another(tensors):
        tensors |= {"b" + name[1:]: tensor.clone() for name, tensor in tensors.items()}
        tensors[f"b.{part}"] = change(tensors[f"b.{part}"])

    assert cause in refusal(tmp_path, writer, change=add_another, symmetric=True)
