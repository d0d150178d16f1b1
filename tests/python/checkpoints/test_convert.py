import json
import subprocess
import sys

import pytest
import ragtile
import torch
from checkpoints import (
    FORMATS,
    INDEX,
    assert_same_bytes,
    contents,
    convert,
    limit_pieces,
    marker,
    quantized_names,
    stored,
    values,
    weight,
    write_model,
)
from safetensors import safe_open
from safetensors.torch import save_file

CONVENTIONS = [*FORMATS, "mxfp8 --target comfyui", "nvfp4 --target comfyui"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def report_rows(report):
    return {line.split()[0]: line for line in report.split("\n\n")[0].splitlines()[1:]}


@pytest.mark.parametrize("options", CONVENTIONS)
def test_every_tensor_is_accounted_for(tmp_path, out, options):
    kept = {
        "model.embed_tokens.weight": (weight(64, 128), "embedding"),
        "lm_head.weight": (weight(64, 128), "output head"),
        "l.0.mlp.gate.weight": (weight(8, 128), "router"),
        "l.0.q_norm.weight": (weight(4, 128), "norm"),
        "l.0.mlp.experts.down_proj_bias": (weight(2, 128), "bias"),
        "l.0.conv.weight": (weight(8, 4, 128), "not a linear layer's weight"),
        "l.0.mask": (torch.full((128, 128), -torch.inf), "not a linear layer's weight"),
        "l.0.empty.weight": (torch.zeros(0, 128), "not a matrix"),
        "l.0.table.weight": (torch.ones(4, 128, dtype=torch.int32), "of type I32"),
        "steps": (torch.tensor(2**40), "not a matrix"),
    }
    layers = {"l.0.mlp.gate_proj.weight": weight(128, 128), "l.0.kv_a.weight": weight(576, 256)}
    source = write_model(tmp_path / "in", {name: pair[0] for name, pair in kept.items()}, layers)
    before = contents(source)

    rows, loaded = report_rows(convert(source, out, options)), ragtile.load(out)

    assert rows.keys() == loaded.keys() == kept.keys() | layers.keys()
    for name, (tensor, reason) in kept.items():
        assert loaded[name].dtype == tensor.dtype
        assert_same_bytes(loaded[name], tensor)
        assert rows[name].endswith(f"kept: {reason}")
    for name, tensor in layers.items():
        error = (values(loaded[name]) - tensor).double().norm() / tensor.double().norm()
        assert rows[name].endswith(f" {error:.2%}")
        assert error < (0.04 if "fp8" in options else 0.13)
    index, on_disk = json.loads((out / INDEX).read_text()), stored(out)
    assert index["weight_map"].keys() == on_disk.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in on_disk.values())
    assert contents(source) == before


@pytest.mark.parametrize("options", CONVENTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_pieces_join_into_what_quantize_gives(tmp_path, monkeypatch, device, options, dtype):
    limit_pieces(monkeypatch, 1000)
    monkeypatch.setattr("ragtile._cli.common.runs_on_gpu", lambda: device.type == "cuda")
    tensors = {"a.weight": weight(300, 384).to(dtype)}
    if "comfyui" not in options:
        tensors["experts.up"] = weight(3, 130, 128).to(dtype)
    source, result = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file(tensors, source, {"licence": "MIT"})

    assert f"on {device.type}." in convert(source, result, f"{options} --include *")

    for name, actual in ragtile.load(result).items():
        expected = ragtile.quantize(tensors[name], options.split()[0])
        # compressed-tensors stores a reciprocal, which can move the global scale's last bit.
        rtol = 2**-21 if options == "nvfp4" else 0
        torch.testing.assert_close(values(actual), values(expected), rtol=rtol, atol=0)
    assert safe_open(result, "pt").metadata()["licence"] == "MIT"


@pytest.mark.parametrize("options", CONVENTIONS)
def test_partial_blocks_are_quantized_where_the_convention_allows(tmp_path, out, options):
    odd = weight(33, 71)
    source = write_model(tmp_path / "in", {"odd.weight": odd, "even.weight": weight(1, 128)})
    rows, actual = report_rows(convert(source, out, options)), ragtile.load(out)["odd.weight"]
    if options in FORMATS[1:]:
        assert torch.equal(actual, odd)
        assert "needs K to be a multiple of" in rows["odd.weight"]
        assert "odd" in marker(out)["ignore"]
    else:
        assert torch.equal(values(actual), values(ragtile.quantize(odd, options.split()[0])))


def test_fused_sets_share_a_global_scale_across_shards(tmp_path, out):
    sets = [
        ["0.attn.q_proj", "0.attn.k_proj", "0.attn.v_proj"],
        ["1.attn.q_proj", "1.attn.k_proj", "1.attn.v_proj"],
        ["0.attn.o_proj"],
        ["0.experts.0.gate_proj", "0.experts.0.up_proj"],
        ["0.experts.1.w1", "0.experts.1.w3"],
        ["0.experts.1.w2"],
    ]
    layers = [layer for members in sets for layer in members]
    tensors = [(f"{layer}.weight", weight(16, 32, scale=2.0**n)) for n, layer in enumerate(layers)]
    convert(
        write_model(tmp_path / "in", dict(tensors[::2]), dict(tensors[1::2])),
        out,
        "nvfp4 --set *=nvfp4",
    )

    on_disk = stored(out)
    for members in sets:
        fused = ragtile.quantize(
            torch.cat([dict(tensors)[f"{m}.weight"] for m in members]), "nvfp4"
        )
        assert_same_bytes(torch.cat([on_disk[f"{m}.weight_packed"] for m in members]), fused.data)
        for member in members:
            assert on_disk[f"{member}.weight_global_scale"] == 1 / fused.global_scale


@pytest.mark.parametrize("value", [0, 2**-130])
def test_a_dead_layer_gets_a_finite_global_scale(tmp_path, out, value):
    dead = torch.full((4, 16), value, dtype=torch.bfloat16)
    convert(write_model(tmp_path / "in", {"a.weight": dead}), out, "nvfp4")
    assert stored(out)["a.weight_global_scale"].isfinite()
    actual = values(ragtile.load(out)["a.weight"])
    torch.testing.assert_close(actual, dead.float(), rtol=0.07, atol=0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts(tmp_path, out, format, transposed):
    stacks = {"experts.gate_up_proj": weight(2, 256, 128), "experts.down_proj": weight(2, 128, 128)}
    as_stored = {name: stack.mT if transposed else stack for name, stack in stacks.items()}
    convert(write_model(tmp_path / "in", as_stored), out, format)
    loaded = ragtile.load(out)
    for name, stack in (as_stored if format == "fp8_128x128" else stacks).items():
        assert (values(loaded[name]) - stack).norm() < 0.13 * stack.float().norm()


@pytest.mark.parametrize("first", ["fp8_128x128", "fp8_1x128", "mxfp8", "cast"])
def test_an_fp8_source_becomes_four_bits(tmp_path, out, first):
    tensors = {"a.weight": weight(130, 256), "experts.down_proj": weight(2, 8, 128)}
    tensors["kept.weight"] = weight(4, 128)
    if first == "cast":
        write_model(tmp_path / "fp8", {n: x.to(torch.float8_e4m3fn) for n, x in tensors.items()})
        decoded = {name: x.float() for name, x in stored(tmp_path / "fp8").items()}
    else:
        convert(write_model(tmp_path / "in", tensors), tmp_path / "fp8", first)
        decoded = {name: values(q) for name, q in ragtile.load(tmp_path / "fp8").items()}

    convert(tmp_path / "fp8", out, "mxfp4 --set a=mxfp4 --exclude kept")

    loaded = ragtile.load(out)
    assert_same_bytes(loaded.pop("kept.weight"), decoded.pop("kept.weight").bfloat16())
    for name, x in decoded.items():
        assert torch.equal(values(loaded[name]), values(ragtile.quantize(x, "mxfp4")))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "l.1.up l.1.gate_proj l.10.up"),
        ("--exclude l.1", "l.10.up"),
        ("--exclude up", "l.1.gate_proj"),
        ("--exclude *_proj --exclude l.10.up.weight", "l.1.up"),
        ("--include lm_head", "l.1.up l.1.gate_proj l.10.up lm_head"),
        ("--include * --exclude l", "lm_head"),
    ],
)
def test_include_and_exclude(tmp_path, out, options, expected):
    layers = ["l.1.up", "l.1.gate", "l.1.gate_proj", "l.10.up", "lm_head"]
    source = write_model(tmp_path / "in", {f"{layer}.weight": weight(4, 32) for layer in layers})
    convert(source, out, f"mxfp4 {options}")
    assert quantized_names(ragtile.load(out)) == {f"{layer}.weight" for layer in expected.split()}
    assert set(marker(out)["ignore"]) == set(layers) - set(expected.split())


def test_other_files_are_copied_but_not_other_weights(tmp_path, out):
    source = write_model(tmp_path / "in", {"a.weight": weight(4, 32)}, config={"name": "é"})
    copied = ["tokenizer.json", "spiece.model", ".gitattributes", "2_Dense/model.safetensors"]
    left = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"]
    for name in [*copied, *left, ".git/HEAD"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)

    report = convert(source, out, "mxfp8")

    assert all((out / name).read_text() == name for name in copied)
    for name in [*left, ".git"]:
        assert f"Not copied: {name}\n" in report
        assert not (out / name).exists()
    assert json.loads((out / "config.json").read_text())["name"] == "é"


def test_a_file_can_become_a_folder_and_shards_a_file(tmp_path, out):
    source = write_model(tmp_path / "in", {"a.weight": weight(4, 32)}, {"b.weight": weight(4, 32)})
    convert(source / "model-00001-of-00002.safetensors", out, "mxfp4")
    convert(source, tmp_path / "out.safetensors", "mxfp4")
    assert contents(out).keys() == {"model.safetensors", "config.json"}
    from_folder, from_file = ragtile.load(out), ragtile.load(tmp_path / "out.safetensors")
    assert quantized_names(from_file) == {"a.weight", "b.weight"}
    assert torch.equal(values(from_folder["a.weight"]), values(from_file["a.weight"]))


def test_weights_may_have_another_name(tmp_path, out):
    name = "diffusion_pytorch_model.safetensors"
    source = write_model(tmp_path / "in", {"a.weight": weight(4, 32)})
    (source / "model.safetensors").rename(source / name)
    (source / f"._{name}").write_text("what macOS leaves in an archive")
    convert(source, out, "mxfp4")
    assert contents(out).keys() == {name, "config.json", "README.md"}
    assert quantized_names(ragtile.load(out)) == {"a.weight"}


def test_tensors_are_aligned_for_readers_that_map_the_file(tmp_path, out):
    odd = {"a": torch.ones(3).bool(), "b": torch.ones(1).half(), "c": torch.tensor(1)}
    source = write_model(tmp_path / "in", odd | {"d.weight": weight(3, 16)})
    convert(source, out, "nvfp4 --target comfyui")
    assert all(tensor.data_ptr() % tensor.itemsize == 0 for tensor in stored(out).values())


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "links"])
def test_models_as_users_have_them_give_the_same_result(tmp_path, out, saved_as):
    shards = {"a.weight": weight(4, 32)}, {"b.weight": weight(4, 32)}
    source = write_model(tmp_path / "in", *shards, config={"name": "é"})
    convert(source, tmp_path / "clean", "nvfp4")
    for number, path in enumerate(sorted(source.iterdir())):
        if saved_as == "links":  # as in Hugging Face's cache
            path.rename(tmp_path / f"blob{number}")
            path.symlink_to(f"../blob{number}")
        elif path.suffix == ".json":
            text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
            path.write_text(text, encoding=saved_as, newline="\r\n")
    convert(source, out, "nvfp4")
    assert contents(out) == contents(tmp_path / "clean")


def test_names_are_reported_as_text(tmp_path, out):
    names = ["[/red]:smile:{0}.weight", "x" * 300 + ".weight", "a\n\x1b[2J.weight"]
    source = write_model(tmp_path / "in", {name: weight(4, 32) for name in names})
    assert report_rows(convert(source, out, "mxfp8")).keys() == {*names[:2], r"a\n\x1b[2J.weight"}


MEASURE_GROWTH = """
import re, sys
from pathlib import Path
from ragtile._cli import app

def peak_after(source):
    app(["quantize", source, source + ".out", "--format", "nvfp4"], standalone_mode=False)
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

small = peak_after(sys.argv[1])
print(peak_after(sys.argv[2]) - small)
"""


def test_memory_stays_below_one_shard(tmp_path):
    """It may hold one result, of 72 MiB, but neither its source nor the others' 225 MiB.

    The sizes are this large because the allocator keeps up to about 50 MiB, by chance.
    """
    rows = weight(128, 4096)
    one_tensor = {"q_proj.weight": rows.repeat(256, 1)}
    many_tensors = {f"{number}.weight": rows.clone() for number in range(800)}
    small = write_model(tmp_path / "small", {"a.weight": rows})
    large = write_model(tmp_path / "large", one_tensor, many_tensors)
    command = [sys.executable, "-c", MEASURE_GROWTH, small, large]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert int(output.split()[-1]) < 192 * rows.nbytes
