import shutil
import sys
import threading

import huggingface_hub
import pytest
import torch
from checkpoints import INDEX, contents, convert, run, stored, weight, write_model
from hub_server import Hub
from huggingface_hub import constants
from ragtile.checkpoints import Checkpoint
from sources import DIFFUSERS_WEIGHTS, add_files, files_in, write_pipeline

NAME = "owner/model"
SHARDS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
NEEDED = {"config.json", INDEX, *SHARDS, "tokenizer.json", "templates/[tools].jinja"}
UNNEEDED = [
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "model.Q4.gguf", "banner.png"),
    *("consolidated.safetensors", "model.fp16.safetensors", "onnx/model.onnx", "onnx/config.json"),
    *("original/model.safetensors", "checkpoint-500/model.safetensors"),
]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hub")
    threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()  # it has read the proxy settings
    assert huggingface_hub.hf_hub_url(NAME, "config.json").startswith(hub.url)
    yield hub
    hub.close()
    huggingface_hub.close_session()


@pytest.fixture
def published(hub):
    shards = {"a.weight": weight(4, 32)}, {"b.weight": weight(4, 32)}
    folder = write_model(hub.root / "model/main", *shards)
    add_files(folder, "tokenizer.json", "templates/[tools].jinja", *UNNEEDED)
    return folder


def read_all(source=NAME, **options):
    checkpoint = Checkpoint(source, **options)
    return {name: checkpoint.read(name) for name in checkpoint.tensors}


def assert_opens_as(folder, **options):
    torch.testing.assert_close(read_all(**options), read_all(folder), rtol=0, atol=0)


def test_only_what_is_needed_is_downloaded_and_only_once(hub, published):
    add_files(published, "2_Dense/model.safetensors")
    checkpoint = Checkpoint(NAME)
    assert files_in(checkpoint.folder) == NEEDED
    assert checkpoint.config == {"model_type": "llama"}
    assert_opens_as(published)
    assert sorted(hub.downloads) == sorted(NEEDED)
    hub.downloads.clear()
    assert_opens_as(published, force_download=True)
    assert set(hub.downloads) == NEEDED


def test_the_command_takes_a_hub_name(published, tmp_path):
    add_files(published, "2_Dense/model.safetensors")
    report = convert(NAME, tmp_path / "out", "nvfp4")
    convert(published, tmp_path / "local", "nvfp4")
    assert files_in(tmp_path / "out") == {*NEEDED, "2_Dense/model.safetensors", "README.md"}
    assert f"ragtile quantize {NAME} " in (tmp_path / "out/README.md").read_text()
    (tmp_path / "out/README.md").unlink()
    assert contents(tmp_path / "out").items() <= contents(tmp_path / "local").items()
    assert all(f"Not copied: {name}\n" in report for name in UNNEEDED)


@pytest.mark.parametrize("first", [None, "int4_g32 --asymmetric", "nvfp4 --target comfyui"])
def test_a_dry_run_downloads_no_weights(hub, tmp_path, first):
    shards = {"a.weight": weight(256, 256)}, {"b.weight": weight(256, 256)}
    folder = hub.root / "model/main"
    if first:
        folder.parent.mkdir(parents=True)
        convert(write_model(tmp_path / "in", *shards), folder, first)
    else:
        write_model(folder, *shards)
    report = convert(NAME, tmp_path / "out", "mxfp8 --dry-run")
    assert report == convert(folder, tmp_path / "out", "mxfp8 --dry-run")
    assert not SHARDS & set(hub.downloads)
    assert 0 < hub.bytes_in_parts < 4000
    assert_opens_as(folder)  # The cache holds nothing that passes for the weights.


def test_a_dry_runs_error_has_the_models_name(hub, tmp_path):
    write_model(hub.root / "model/main", {"norm.weight": weight(4, 32)})
    result = run(NAME, tmp_path / "out", "mxfp8 --dry-run")
    assert f"error: {NAME} has nothing to quantize" in result.stderr


def test_a_pipelines_other_models_are_downloaded_only_for_a_folder(hub, tmp_path):
    needed = write_pipeline(hub.root / "model/main")
    add_files(hub.root / "model/main", f"vae_1_0/{DIFFUSERS_WEIGHTS}")
    convert(NAME, tmp_path / "out.safetensors", "nvfp4")
    other_weights = {f"vae/{DIFFUSERS_WEIGHTS}", "text_encoder/pytorch_model.bin"}
    assert set(hub.downloads) == needed - other_weights
    convert(NAME, tmp_path / "out", "nvfp4")
    assert set(hub.downloads) == files_in(tmp_path / "out") == needed
    assert "to_q.weight_packed" in stored(tmp_path / "out/transformer")


def test_a_revision_a_subfolder_and_a_cache_folder(hub, published, tmp_path):
    old = write_model(hub.root / "model/v1/small", {"c.weight": weight(4, 32)})
    write_model(hub.root / "model/v1/large", {"d.weight": weight(4, 32)})
    assert_opens_as(old, revision="v1", subfolder="small", cache_dir=tmp_path / "other")
    assert sorted(hub.downloads) == ["small/config.json", "small/model.safetensors"]
    assert not (tmp_path / "cache").exists()
    assert read_all(old.parent, subfolder="small").keys() == {"c.weight"}
    with pytest.raises(FileNotFoundError, match="only in sub-folders, so name one of large, small"):
        read_all(revision="v1")
    with pytest.raises(FileNotFoundError, match="owner/model has no folder tiny"):
        read_all(revision="v1", subfolder="tiny")
    with pytest.raises(FileNotFoundError, match="owner/model has no revision 'v2'"):
        read_all(revision="v2")


def test_a_gated_model_needs_its_token(hub, published):
    hub.token = "secret"
    with pytest.raises(PermissionError, match="owner/model is gated"):
        read_all()
    assert_opens_as(published, token="secret")


@pytest.mark.parametrize("how", ["local_files_only", "HF_HUB_OFFLINE", "unreachable"])
def test_the_cache_serves_without_the_hub(hub, published, monkeypatch, how):
    read_all()
    hub.close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "HF_HUB_OFFLINE")
    options = {"local_files_only": how == "local_files_only"}
    assert_opens_as(published, **options)
    why = "asking the hub failed" if how == "unreachable" else "downloads are off"
    with pytest.raises(FileNotFoundError, match=f"models/typo is neither a local .* and {why}"):
        read_all("models/typo", **options)


def test_a_cache_that_another_library_filled_serves_offline(hub, published):
    add_files(published, "README.md")
    huggingface_hub.snapshot_download(NAME, allow_patterns=["config.json", INDEX, *SHARDS])
    hub.close()
    with pytest.raises(ConnectionError, match=r"could not download all of .* HF_HUB_OFFLINE=1"):
        read_all()
    assert_opens_as(published, local_files_only=True)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("is_begun", [False, True])
def test_any_one_refusal_is_retried(hub, tmp_path, monkeypatch, status, is_begun):
    monkeypatch.setattr("time.sleep", lambda _: None)
    folder = write_model(hub.root / "model/main", {"a.weight": weight(4, 32)})
    read_all()
    for number in range(1, hub.requests + 1):
        cache, hub.refusals = tmp_path / f"cache{number}", {}
        if is_begun:
            huggingface_hub.hf_hub_download(NAME, "config.json", cache_dir=cache)
        hub.refusals = {hub.requests + number: status}
        assert_opens_as(folder, cache_dir=cache)


def test_a_hub_that_keeps_refusing_is_named(hub, published):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    hub.refusals = dict.fromkeys(range(100), 503)
    with pytest.raises(FileNotFoundError, match=r"lacks its weights, and asking .* failed .*503"):
        read_all()


@pytest.mark.parametrize(
    ("cached", "missing"),
    [
        (["config.json"], "its weights"),
        (["config.json", INDEX, min(SHARDS)], max(SHARDS)),
        (["config.json", *SHARDS], "the index of its shards"),
        ([INDEX, *SHARDS], "config.json"),
    ],
)
def test_an_incomplete_cache_is_named(published, cached, missing):
    huggingface_hub.snapshot_download(NAME, allow_patterns=cached)
    message = f"incomplete copy of {NAME}, which lacks {missing}, and downloads are off"
    with pytest.raises(FileNotFoundError, match=message):
        read_all(local_files_only=True)


def test_a_local_folder_wins_over_a_hub_name(hub, published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / NAME, {"local.weight": weight(4, 32)})
    assert read_all().keys() == {"local.weight"}
    shutil.rmtree(NAME)
    assert_opens_as(published)


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("models/typo", "a model on the hub (a private one needs `hf auth login`)"),
        *(
            (path, "a hub name of the form owner/model")
            for path in ("typo", "./owner/model", "owner/model/", "a/b/c", "models/x.safetensors")
        ),
    ],
)
def test_a_mistyped_path_is_neither(published, tmp_path, source, ending):
    result = run(source, tmp_path / "out", "nvfp4")
    assert result.exit_code == 1
    assert result.stderr == f"error: {source} is neither a local file or folder nor {ending}\n"


def test_pickles_are_not_downloaded(hub):
    add_files(hub.root / "model/main", "config.json", "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="owner/model has no safetensors file"):
        read_all()
    assert hub.downloads == ["config.json"]


def test_a_taken_destination_is_refused_before_a_download(hub, published, tmp_path):
    assert "already exists" in run(NAME, tmp_path, "nvfp4").stderr
    assert hub.downloads == []


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match=r"not a local file or folder; .* ragtile\[hub\]"):
        read_all()
