"""Writes a result so that it appears whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ragtile._checkpoints.files import CONFIG, WEIGHTS, Checkpoint, Json

# A reader might take these unquantized weights in place of ours.
_OTHER_WEIGHTS = {".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".pt", ".pth"}

# Writes the tensors of some shards to a file, with a marker inside. Returns each one's size.
WriteFile = Callable[[Path, Sequence[Path], Json], dict[str, int]]


def _check_free(destination: Path) -> None:
    if os.path.lexists(destination):
        raise FileExistsError(f"{destination} already exists")


@contextmanager
def _staged(destination: Path) -> Iterator[Path]:
    """A path to write, which is renamed to `destination` if the block raises nothing."""
    parent = destination.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{destination.name}.partial-", dir=parent) as scratch:
        result = Path(scratch, "unfinished")
        try:
            yield result
        except OSError as error:
            raise OSError(f"could not write {destination}: {error}") from error
        for path in Path(scratch).rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        _check_free(destination)
        result.rename(destination)


def _write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _copy_other_files(checkpoint: Checkpoint, folder: Path) -> list[Path]:
    """Returns the paths that it left out."""
    rewritten = {*checkpoint.shards, checkpoint.index, checkpoint.folder / CONFIG}
    left_out = []

    def copy(source: Path, target: Path) -> None:
        target.mkdir(exist_ok=True)
        for path in sorted(set(source.iterdir()) - rewritten):
            suffix = Path(path.name.removesuffix(".index.json")).suffix
            is_other_model = suffix == ".safetensors" and source == checkpoint.folder
            if path.is_dir() and not (path.is_symlink() or path.name.startswith(".")):
                copy(path, target / path.name)
            elif path.is_dir() or suffix in _OTHER_WEIGHTS or is_other_model:
                left_out.append(path.relative_to(checkpoint.folder))
            else:
                shutil.copyfile(path, target / path.name)

    copy(checkpoint.folder, folder)
    return left_out


def _write_folder(
    folder: Path, source: Checkpoint, marker: Json, write_file: WriteFile
) -> list[Path]:
    folder.mkdir()
    left_out = _copy_other_files(source, folder) if source.path.is_dir() else []
    weight_map: dict[str, str] = {}
    total_size = 0
    for shard in source.shards:
        path = folder / (WEIGHTS if shard == source.path else shard.name)
        sizes = write_file(path, [shard], {})
        weight_map |= dict.fromkeys(sizes, path.name)
        total_size += sum(sizes.values())
    # These come last, so that nothing would load what a killed conversion leaves behind.
    if source.index:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        _write_json(folder / source.index.name, index)
    if config := source.config | marker:
        _write_json(folder / CONFIG, config)
    return left_out


def write(path: Path, source: Checkpoint, marker: Json, write_file: WriteFile) -> list[Path]:
    """Makes one file, or a folder like the source. Returns the source's paths that it left out."""
    _check_free(path)
    if path.resolve().is_relative_to(source.path.resolve()):
        raise ValueError(f"{path} is inside {source.path}, and the source is never changed")
    with _staged(path) as staged:
        if path.suffix != ".safetensors":
            return _write_folder(staged, source, marker, write_file)
        write_file(staged, source.shards, marker)
        return []
