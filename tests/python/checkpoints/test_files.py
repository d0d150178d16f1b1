"""Reading and writing at the limits of a process: threads, descriptors, signals and time."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ragtile
import torch
from checkpoints import assert_same_bytes, contents, convert, quantized_names, weight, write_model
from ragtile._checkpoints.files.checkpoint import DTYPES
from ragtile._checkpoints.files.shard import Entry, ShardWriter
from ragtile.checkpoints import Checkpoint
from safetensors.torch import save_file


def write_headers(path, entries):
    zeros = {name: torch.zeros(entry.size, dtype=torch.uint8) for name, entry in entries.items()}
    with ShardWriter(path, entries, {}) as writer:
        writer.write(zeros)
    return path


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "in", {"a.weight": weight(4, 32)})


def test_every_type_and_shape_is_read_as_safetensors_wrote_it(tmp_path):
    tensors = {"scalar": torch.tensor(3.0), "empty": torch.zeros(0, 3)}
    for name, dtype in DTYPES.items():
        codes = torch.randint(2 if name == "BOOL" else 256, (3, 16), dtype=torch.uint8)
        tensors[name] = codes.view(dtype)
    save_file(tensors, tmp_path / "x.safetensors")
    checkpoint = Checkpoint(tmp_path)
    with torch.device("meta"):
        for name, tensor in tensors.items():
            actual, header = checkpoint.read(name), checkpoint.header(name)
            assert (actual.dtype, header.dtype) == (tensor.dtype, tensor.dtype)
            assert header.shape == tensor.shape
            assert_same_bytes(actual, tensor)


@pytest.mark.parametrize("entry", [Entry("F6_E2M3", (4,), 3), Entry("F4", (2, 3), 3)])
def test_a_type_that_pytorch_lacks_is_named(tmp_path, entry):
    with pytest.raises(ValueError, match=f"x is {entry.dtype} .* which PyTorch cannot hold"):
        ragtile.load(write_headers(tmp_path / "x.safetensors", {"x": entry}))


def test_threads_read_at_once(tmp_path):
    tensors = {str(number): weight(64, 256 + number) for number in range(32)}
    names = [*tensors] * 20
    folder = write_model(tmp_path / "in", tensors)
    checkpoint = Checkpoint(folder)
    with ThreadPoolExecutor(8) as pool:
        for name, actual in zip(names, pool.map(checkpoint.read, names), strict=True):
            assert torch.equal(actual, tensors[name])


def test_a_file_replaced_while_open_is_not_misread(source):
    checkpoint = Checkpoint(source)
    save_file({"other.weight": weight(8, 32)}, source / "model.safetensors")
    with pytest.raises(ValueError, match=r"changed before a\.weight could be read"):
        checkpoint.read("a.weight")


def test_more_shards_than_file_descriptors(tmp_path):
    source = write_model(tmp_path / "in", *({f"{n}.weight": weight(1, 32)} for n in range(300)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        convert(source, tmp_path / "out", "mxfp8")
        loaded = ragtile.load(tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(quantized_names(loaded)) == 300


def test_opening_takes_linear_time(tmp_path):
    def seconds_per_tensor(count):
        entries = {f"{number}.weight": Entry("U8", (1,), 1) for number in range(count)}
        path = write_headers(tmp_path / f"{count}.safetensors", entries)
        start = time.process_time()
        checkpoint = Checkpoint(path)
        assert len(checkpoint.tensors) == count
        return (time.process_time() - start) / count

    # Quadratic time would give 50. Garbage collection gives more than 1.
    assert seconds_per_tensor(100_000) < 10 * seconds_per_tensor(2000)


WAIT_WHILE_WRITING = """
import sys, time
from ragtile._checkpoints.files.shard import ShardWriter
from ragtile._cli import app

def wait(*_):
    print("writing", flush=True)
    for _ in range(600):
        time.sleep(0.1)

ShardWriter.write = wait
app(["quantize", *sys.argv[1:], "--format", "nvfp4"])
"""


def test_sigterm_removes_the_partial_folder(source, tmp_path):
    before = contents(tmp_path)
    command = [sys.executable, "-c", WAIT_WHILE_WRITING, source, tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"writing\n"
        assert list(tmp_path.glob("out.partial-*"))
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert contents(tmp_path) == before


def test_only_a_killed_conversions_folder_is_removed(source, tmp_path):
    (tmp_path / "out.partial-mine").mkdir()
    (tmp_path / "out.partial-mine/notes.txt").touch()
    command = [sys.executable, "-c", WAIT_WHILE_WRITING, source, tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"writing\n"
        live = contents(tmp_path)
        convert(source, tmp_path / "out", "mxfp8")
        shutil.rmtree(tmp_path / "out")
        after = contents(tmp_path)
        process.kill()
    assert after == live
    convert(source, tmp_path / "out", "mxfp8")
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out", "out.partial-mine"}


def test_signals_are_left_as_they_were(source, tmp_path, monkeypatch):
    monkeypatch.setattr(ShardWriter, "write", lambda *_: os.kill(os.getpid(), signal.SIGHUP))
    on_term, on_hangup = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
    try:
        convert(source, tmp_path / "out", "mxfp8")
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, on_hangup)
    assert signal.getsignal(signal.SIGTERM) == on_term
