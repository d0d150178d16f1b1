import errno
import shutil

import pytest
import torch
from checkpoints import INDEX, contents, run, weight, write_json, write_model
from ragtile._checkpoints.files.shard import ShardWriter
from safetensors.torch import save_file

LAST = "model-00002-of-00002.safetensors"


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "in", {"a.weight": weight(4, 32)}, {"b.weight": weight(4, 32)})


@pytest.fixture
def refused(tmp_path, source):
    def check(message, options="nvfp4", source=source, out="out"):
        before = contents(tmp_path)
        result = run(source, tmp_path / out, options)
        (line,) = result.stderr.splitlines()
        assert (result.exit_code, result.stdout) == (1, "")
        assert line.startswith("error: ")
        assert message in line
        assert contents(tmp_path) == before

    return check


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("int4", "--format is 'int4'; it must be one of fp8_1x128"),
        ("nvfp4 --target gguf", "--target is 'gguf'"),
        ("mxfp4 --target comfyui", "'mxfp4'; it must be one of mxfp8, nvfp4"),
        ("nvfp4 --exclude typo", "--exclude 'typo' matches no tensor"),
        ("nvfp4 --include typo", "--include 'typo' matches no tensor"),
        ("nvfp4 --exclude *", "nothing to quantize (--exclude: 2)"),
    ],
)
def test_bad_options(refused, options, message):
    refused(message, options)


@pytest.mark.parametrize("length", [0, 4, 20, -1])
def test_a_truncated_shard(refused, source, length):
    (source / LAST).write_bytes((source / LAST).read_bytes()[:length])
    refused(f"{LAST} is truncated")


@pytest.mark.parametrize(("name", "message"), [(LAST, LAST), (INDEX, "no single index")])
def test_a_missing_file(refused, source, name, message):
    (source / name).unlink()
    refused(message)


def test_a_missing_source(refused, tmp_path):
    refused(
        f"{tmp_path}/nothing is neither a local file or folder nor", source=tmp_path / "nothing"
    )


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
@pytest.mark.parametrize("name", ["b.weight", "norm.weight", "experts.down_proj"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_weight(refused, source, format, name, value):
    tensors = {"b.weight": weight(4, 32), "norm.weight": weight(32)}
    tensors["experts.down_proj"] = weight(2, 4, 32)
    tensors[name].view(-1)[-1] = value
    save_file(tensors, source / LAST)
    refused(f"{name} holds a NaN or an infinity", format)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"c.weight": torch.full((1, 32), 3.39e38)}, "c.weight holds a value that mxfp8 rounds"),
        ({"c.qweight": torch.ones(4, 4, dtype=torch.int32)}, "integer weights from GPTQ or AWQ"),
        ({"a.weight": torch.ones(4, 32)}, "a.weight is in both"),
        ({"experts.w": torch.ones(1, 1, 32), "experts.w_scale": torch.ones(1)}, "would overwrite"),
    ],
)
def test_bad_tensors(refused, source, tensors, message):
    save_file(tensors | {"b.weight": weight(4, 32)}, source / LAST)
    refused(message, "mxfp8 --include *")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"quantization_config": {"bits": 4}}', "it has quantization_config"),
        ("config.json", '{"model_type": "gpt2"}', "nothing to quantize (stored as [K, N]: 2)"),
        ("config.json", '{"a": 1,}', "config.json is not valid JSON"),
        ("config.json", "[]", "config.json must be a JSON object"),
        (INDEX, "{}", "weight_map in"),
        (INDEX, '{"weight_map": {}}', "lists no tensors"),
        (INDEX, f'{{"weight_map": {{"c.weight": "{LAST}"}}}}', f"lists c.weight in {LAST}"),
    ],
)
def test_bad_json(refused, source, name, text, message):
    (source / name).write_text(text)
    refused(message)


@pytest.mark.parametrize("shard", ["../x.safetensors", "{}/x.safetensors", "..", "x.bin", ""])
def test_a_shard_name_stays_in_the_folder(refused, source, tmp_path, shard):
    shutil.copy(source / LAST, tmp_path / "x.safetensors")
    shard = shard.format(tmp_path)
    write_json(source / INDEX, {"weight_map": {"b.weight": shard}})
    refused(f"names the shard {shard!r}")


def test_pickles_are_not_loaded(refused, tmp_path):
    pickle = tmp_path / "old/pytorch_model.bin"
    pickle.parent.mkdir()
    torch.save({"a.weight": weight(4, 32)}, pickle)
    refused("pickles are never loaded", source=pickle.parent)
    refused("is not a safetensors file", source=pickle)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("in", "in already exists"),
        ("empty", "empty already exists"),
        ("dangling", "dangling already exists"),
        ("in/fp4", "the source is never changed"),
    ],
)
def test_bad_destinations(refused, tmp_path, out, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").symlink_to("nothing")
    refused(message, out=out)


def test_a_full_disk(refused, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ShardWriter, "write", fail)
    refused("out: [Errno 28] No space left")


def test_an_interrupted_run_never_looks_finished(source, tmp_path, monkeypatch):
    before, at_interruption = contents(tmp_path), {}

    def stop(*_):
        at_interruption.update(contents(tmp_path))
        raise KeyboardInterrupt

    monkeypatch.setattr(ShardWriter, "write", stop)
    assert run(source, tmp_path / "out", "nvfp4").exit_code == 130
    assert contents(tmp_path) == before
    left_by_a_kill = at_interruption.keys() - before.keys()
    assert len(left_by_a_kill) == 4
    assert all(path.startswith("out.partial-") and ".json" not in path for path in left_by_a_kill)
