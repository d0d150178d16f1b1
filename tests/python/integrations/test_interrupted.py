"""A save or a conversion that is killed, or fills the disk, leaves the old model or the new one."""

import contextlib
import json
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import peft
import pytest
import ragtile
import torch
import transformers
from checkpoints import contents, convert, run, values, weight, write_model
from fp8_kernels import fp8_path
from interruptions import interrupted
from lora import lora_config, randomize
from ragtile.integrations.transformers import from_pretrained
from safetensors import SafetensorError
from safetensors.torch import load_file
from small_lm import small_lm
from tiny_models import logits, tiny_model

USERS_FILES = {
    "tokenizer.json": b"{}",
    "model.fp16.safetensors": b"another variant",
    ".git/HEAD": b"ref",
    "checkpoint-4/model.safetensors": b"earlier",
}
ONE_FILE, SHARDS = "50GB", "200KB"


@pytest.fixture(scope="module")
def in_new_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("OMP_NUM_THREADS", "1")
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(int).result()
    with pool:
        yield lambda *call: pool.submit(*call).result()


def stock_logits(folder):
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    with fp8_path(keeps_fp8=False):
        return logits(getattr(transformers, name).from_pretrained(folder, dtype=torch.bfloat16))


def llama(folder, format, **changes):
    tiny_model("llama", num_hidden_layers=1, **changes).save_pretrained(folder)
    return from_pretrained(folder, format=format)


def adapter(folder, rank):
    return randomize(
        peft.get_peft_model(llama(folder, "mxfp8"), lora_config(r=rank, target_parameters=None))
    )


def old_and_new(kind, folder):
    """They differ in their configurations too, so a mixture would be neither."""
    if kind == "adapter":
        return adapter(folder / "a", 2), adapter(folder / "b", 4)
    if kind == "experts":
        return small_lm(experts=2), small_lm(experts=3)
    return llama(folder / "a", "mxfp8"), llama(folder / "b", "fp8_128x128", vocab_size=100)


def add_users_files(folder):
    for name, content in USERS_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def what_loads(folder):
    if (folder / "adapter_config.json").exists():
        settings, tensors = "adapter_config.json", load_file(folder / "adapter_model.safetensors")
    else:
        settings, tensors = "config.json", ragtile.load(folder)
    plain = {n: values(t) if isinstance(t, ragtile.Quantized) else t for n, t in tensors.items()}
    sums = {name: tensor.double().sum().item() for name, tensor in plain.items()}
    return json.loads((folder / settings).read_text()), sums


def interrupt_saves(folder, kind, before, after, how):
    old, new = old_and_new(kind, folder)
    old.save_pretrained(folder / "old", max_shard_size=before)
    add_users_files(folder / "old")
    new.save_pretrained(folder / "new", max_shard_size=after)

    def save(place):
        new.save_pretrained(place, max_shard_size=after)

    return interrupted(save, folder / "old", how)


@pytest.mark.parametrize(
    ("kind", "before", "after", "how"),
    [
        ("quantized", ONE_FILE, SHARDS, "kill"),
        ("quantized", SHARDS, ONE_FILE, "kill"),
        ("quantized", SHARDS, SHARDS, "full"),
        ("experts", ONE_FILE, ONE_FILE, "kill"),
        ("adapter", ONE_FILE, ONE_FILE, "kill"),
    ],
)
def test_a_save_that_is_stopped_at_any_write(in_new_process, tmp_path, kind, before, after, how):
    folders = in_new_process(interrupt_saves, tmp_path, kind, before, after, how)
    either = [what_loads(tmp_path / name) for name in ("old", "new")]
    outcomes = [either.index(what_loads(folder)) for folder in folders]
    assert outcomes == sorted(outcomes)
    assert (outcomes[0], outcomes[-1]) == (0, 1)
    assert len(outcomes) > 10
    assert contents(folders[-1]).keys() - USERS_FILES.keys() - {".git", "checkpoint-4"} == set(
        contents(tmp_path / "new")
    )
    for folder in folders:
        assert all((folder / name).read_bytes() == data for name, data in USERS_FILES.items())
        assert (
            how == "kill" or folder == folders[-1] or contents(folder) == contents(tmp_path / "old")
        )
    if kind == "adapter":
        return

    # On each side of the switch, transformers finds the same model, and the next save tidies up.
    switch = outcomes.index(1)
    for folder, name in zip(folders[switch - 1 : switch + 1], ("old", "new"), strict=True):
        assert torch.equal(*(stock_logits(place) for place in (folder, tmp_path / name)))
        small_lm(experts=2).save_pretrained(folder)
        assert not [
            path for path in folder.iterdir() if path.is_symlink() or "partial" in path.name
        ]


def test_a_disk_that_fills_in_the_middle_of_a_file(tmp_path):
    old, new = old_and_new("quantized", tmp_path)
    old.save_pretrained(tmp_path / "out")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        with pytest.raises((OSError, SafetensorError), match="File too large"):
            new.save_pretrained(tmp_path / "out")
        result = run(tmp_path / "a", tmp_path / "converted", "mxfp8")
    assert "File too large" in result.stderr
    assert contents(tmp_path) == before


def interrupt_conversions(folder, name, how):
    (folder / "parent").mkdir()
    return interrupted(
        lambda parent: convert(folder / "in", parent / name, "mxfp8"), folder / "parent", how
    )


@pytest.mark.parametrize("how", ["kill", "full"])
@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_conversion_that_is_stopped_at_any_write(in_new_process, tmp_path, name, how):
    shards = ({f"{layer}.weight": weight(4, 32)} for layer in "ab")
    add_users_files(write_model(tmp_path / "in", *shards, config={"name": "two layers"}))
    parents = in_new_process(interrupt_conversions, tmp_path, name, how)
    assert len(parents) > 3
    for parent in parents:
        if (parent / name).exists():
            assert contents(parent).items() >= contents(parents[-1]).items()
        elif how == "full":
            assert not contents(parent)
        run(tmp_path / "in", parent / name, "mxfp8")
        assert contents(parent) == contents(parents[-1])
    assert len(ragtile.load(parents[-1] / name)) == 2
