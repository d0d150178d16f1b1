"""A model's experts are read in batches. Each must get the values that `load` gives it alone."""

import json

import pytest
import ragtile
import torch
from checkpoints import INDEX, convert, stored, values, write_model
from int4_writers import WRITERS, write_int4_model
from published import compressed
from ragtile._checkpoints.readers import batches
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model

FP8 = compressed("float-quantized", type="float", num_bits=8)
NVFP4 = compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16)
LATE_EXPERT = "model.layers.1.mlp.experts.3.up_proj"


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    """Tiny experts then end in a batch that is not full, as large ones do."""
    monkeypatch.setattr(batches, "_BATCH_BYTES", 44_000)


def fp8(scale_shape):
    def parts(rows, columns):
        data = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        return {"": data, "_scale": torch.rand(scale_shape(rows, columns)) + 0.1}

    return FP8, parts


def nvfp4(data, global_scale, shape):
    def parts(rows, columns):
        return {
            data: torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
            "_scale": (torch.rand(rows, columns // 16) + 0.1).to(torch.float8_e4m3fn),
            global_scale: torch.rand(shape(rows)) + 0.1,
        }

    return NVFP4, parts


LAYOUTS = {
    "FP8, a scalar": fp8(lambda n, k: ()),
    "FP8, one": fp8(lambda n, k: (1,)),
    "FP8, one by one": fp8(lambda n, k: (1, 1)),
    "FP8, one in three dimensions": fp8(lambda n, k: (1, 1, 1)),
    "FP8, a vector": fp8(lambda n, k: (n,)),
    "FP8, a column": fp8(lambda n, k: (n, 1)),
    "FP8, blocks": fp8(lambda n, k: (n // 128, k // 128)),
    "NVFP4, a divisor": nvfp4("_packed", "_global_scale", lambda n: (1,)),
    "NVFP4, a factor": nvfp4("", "_scale_2", lambda n: ()),
    "NVFP4, a factor for each row": nvfp4("", "_scale_2", lambda n: (n,)),
}


def write_experts(folder, marker, parts_for, edit=dict):
    """In three shards, which cut across every weight. `parts_for` is given a name and a shape."""
    model = tiny_model("qwen3_moe", hidden_size=256, moe_intermediate_size=128)
    model.save_pretrained(folder / "plain")
    tensors = {}
    for name, tensor in stored(folder / "plain").items():
        parts = parts_for(name, *tensor.shape) if ".experts." in name else {"": tensor}
        tensors |= {name + suffix: part for suffix, part in parts.items()}
    items = list(edit(tensors).items())
    config = model.config.to_dict() | {"quantization_config": marker}
    return write_model(folder / "model", *(dict(items[i::3]) for i in range(3)), config=config)


def assert_holds_what_load_gives(folder, device):
    model, alone = from_pretrained(folder, device_map=device), ragtile.load(folder)
    for number, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        gate, up = values(experts.gate_up_proj).cpu().chunk(2, 1)
        for role, stack in {"gate": gate, "up": up, "down": values(experts.down_proj)}.items():
            for expert, matrix in enumerate(stack.cpu()):
                name = f"model.layers.{number}.mlp.experts.{expert}.{role}_proj.weight"
                assert torch.equal(matrix, values(alone[name])), name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_scales(tmp_path, device, layout):
    marker, parts = LAYOUTS[layout]
    folder = write_experts(tmp_path, marker, lambda _, *shape: parts(*shape))
    assert_holds_what_load_gives(folder, device)


def test_a_divisor_among_factors_of_the_same_shape(tmp_path):
    def parts(name, *shape):
        suffix = "_global_scale" if name.startswith(LATE_EXPERT) else "_scale_2"
        return nvfp4("", suffix, lambda n: ())[1](*shape)

    assert_holds_what_load_gives(write_experts(tmp_path, NVFP4, parts), "cpu")


@pytest.mark.parametrize(("size", "symmetric"), [(32, False), (-1, True)])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_packing_of_int4(tmp_path, writer, size, symmetric):
    model = tiny_model("qwen3_moe", hidden_size=256, moe_intermediate_size=128)
    write_int4_model(tmp_path, model, writer, size, symmetric)
    assert_holds_what_load_gives(tmp_path / "int4", "cpu")


def test_an_unused_index_among_indices_in_order(tmp_path):
    write_int4_model(tmp_path, tiny_model("qwen3_moe"), "gptq_v2")
    folder, name = tmp_path / "int4", f"{LATE_EXPERT}.g_idx"
    shard = folder / json.loads((folder / INDEX).read_text())["weight_map"][name]
    tensors = load_file(shard)
    save_file({key: t.clone() for key, t in tensors.items()} | {name: tensors[name] * 0 - 1}, shard)
    assert_holds_what_load_gives(folder, "cpu")


@pytest.mark.parametrize("scale", [None, torch.ones(3, 3)], ids=["missing", "of another shape"])
def test_one_damaged_expert_is_named(tmp_path, scale):
    def damage(tensors):
        del tensors[f"{LATE_EXPERT}.weight_scale"]
        return tensors if scale is None else tensors | {f"{LATE_EXPERT}.weight_scale": scale}

    marker, parts = LAYOUTS["FP8, blocks"]
    folder = write_experts(tmp_path, marker, lambda _, *shape: parts(*shape), damage)
    with pytest.raises(ValueError, match=LATE_EXPERT):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("global_scale", lambda scale: scale * 2, r"global scales of \S+3\.gate_proj.* differ"),
        ("scale", lambda scale: scale[:, :1].clone(), r"cannot be read: scales has shape"),
    ],
)
def test_a_split_stack_whose_layers_disagree(tmp_path, part, change, message):
    tiny_model("granitemoe").save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", "nvfp4")
    tensors = stored(tmp_path / "out")
    name = f"model.layers.1.block_sparse_moe.experts.3.up_proj.weight_{part}"
    save_file(tensors | {name: change(tensors[name])}, tmp_path / "out" / "model.safetensors")
    for read in (ragtile.load, from_pretrained):
        with pytest.raises(ValueError, match=message):
            read(tmp_path / "out")


def test_headers_of_one_kind_are_not_tied(tmp_path):
    marker, parts = LAYOUTS["FP8, blocks"]
    folder = write_experts(tmp_path, marker, lambda _, *shape: parts(*shape))
    data = [q.data for name, q in ragtile.load(folder, device="meta").items() if "experts" in name]
    assert len(set(map(id, data))) == len(data) > 1
