"""Writes a result so that it appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ragtile._checkpoints import companions
from ragtile._checkpoints.files import Checkpoint
from ragtile._checkpoints.layout import CONFIG, WEIGHTS, Json, is_safetensors
from ragtile._checkpoints.refusal import REFUSAL_KEY, with_entries
from ragtile._checkpoints.scratch import NEW, remove_abandoned, scratch_in, sync

# The second is what early versions of compressed-tensors wrote. The third is about the old files.
_MARKER_KEYS = ("quantization_config", "compression_config", REFUSAL_KEY)

# Writes the tensors of some shards to a file, with a marker inside. Returns each one's size.
WriteFile = Callable[[Path, Sequence[Path], Json], dict[str, int]]


def _scratch_prefix(destination: Path) -> str:
    return f"{destination.name}.partial-"


@contextmanager
def _staged(destination: Path) -> Iterator[Path]:
    """A path to write, which is renamed to `destination` if the block raises nothing."""
    with scratch_in(destination.parent, _scratch_prefix(destination)) as scratch:
        try:
            yield scratch / NEW
            sync(*scratch.rglob("*"))
        except OSError as error:
            raise OSError(f"could not write {destination}: {error}") from error
        check_free(destination)
        (scratch / NEW).rename(destination)


def _write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _without_markers(config: Json) -> Json:
    """A multimodal model may have a marker in the config of each part, such as `text_config`."""
    return {
        key: _without_markers(value)
        if key.endswith("_config") and isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in _MARKER_KEYS
    }


def _write_model(folder: Path, source: Checkpoint, marker: Json, write_file: WriteFile) -> None:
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
    if config := with_entries(_without_markers(source.config), marker):
        _write_json(folder / CONFIG, config)


def is_one_file(path: Path) -> bool:
    return is_safetensors(path.name)


def check_free(path: Path) -> None:
    """Also removes what killed conversions left, even one that had just made `path`."""
    remove_abandoned(path.parent, _scratch_prefix(path))
    if os.path.lexists(path):
        raise FileExistsError(f"{path} already exists")


def write(path: Path, source: Checkpoint, marker: Json, write_file: WriteFile) -> list[Path]:
    """Makes one file, or a folder like the source. Returns the source's paths that it left out."""
    check_free(path)
    if path.resolve().is_relative_to(source.path.resolve()):
        raise ValueError(f"{path} is inside {source.path}, and the source is never changed")
    if is_one_file(path):
        with _staged(path) as staged:
            write_file(staged, source.shards, marker)
        return []
    root, copied, left_out = companions.find(source)
    with _staged(path) as staged:
        staged.mkdir()
        for name in copied:
            if (root / name).is_dir():
                (staged / name).mkdir()
            else:
                shutil.copyfile(root / name, staged / name)
        _write_model(staged / source.folder.relative_to(root), source, marker, write_file)
    return left_out
