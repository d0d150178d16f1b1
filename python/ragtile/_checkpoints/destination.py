"""Writes a result so that it appears whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ragtile._checkpoints.files import CONFIG, Checkpoint, Json

# A reader might take these unquantized weights in place of ours.
_OTHER_WEIGHTS = {".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".pt", ".pth"}


def check_free(destination: Path) -> None:
    if os.path.lexists(destination):
        raise FileExistsError(f"{destination} already exists")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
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
        check_free(destination)
        result.rename(destination)


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def copy_other_files(checkpoint: Checkpoint, folder: Path) -> list[Path]:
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
