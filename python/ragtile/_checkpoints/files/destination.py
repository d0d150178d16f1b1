"""Writes a result so that it appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ragtile._checkpoints.files import layout, readme
from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.entries import with_entries
from ragtile._checkpoints.files.layout import CONFIG, WEIGHTS, Json, is_safetensors
from ragtile._checkpoints.files.scratch import NEW, remove_abandoned, scratch_in, sync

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
    if config := with_entries(source.config, marker):
        _write_json(folder / CONFIG, config)


def _is_other_copy(path: Path, source: Checkpoint, root: Path, components: list[str]) -> bool:
    """A reader might take these unquantized weights in place of ours."""
    if path.parent in (root, source.folder):
        return layout.holds_weights(path.name)
    if not layout.is_other_format(path.name):
        return False
    # A pipeline needs each of its other components, even one that has only a pickle.
    is_component = path.parent.parent == root and path.parent.name in components
    is_pickle = path.name.endswith((".bin", ".bin.index.json"))
    return not (is_component and is_pickle) or any(path.parent.glob("*.safetensors"))


def _companions(source: Checkpoint, root: Path) -> tuple[list[Path], list[Path]]:
    """The files around the weights that are copied, each after its folder, and the others."""
    is_folder = source.path.is_dir()
    copied, left_out = list[Path](), list[Path]()
    # A lone file may be among unrelated ones, unless its name and a config make it the model's.
    if not (
        is_folder or source.index or (source.config and layout.is_usual_file(source.path.name))
    ):
        return [], []
    rewritten = {*source.shards, source.index, source.folder / CONFIG}
    # A reader would misread our weights by these.
    markers = {source.folder / name for name in (layout.MODELOPT_CONFIG, *layout.INT4_CONFIGS)}
    components = layout.components(root) if is_folder else []

    def visit(folder: Path) -> None:
        for path in sorted(set(filter(layout.is_present, folder.iterdir())) - rewritten):
            if not path.is_dir():
                copy = path not in markers and not _is_other_copy(path, source, root, components)
            elif folder == root and path.name in components:
                copy = True  # even through a link, which is how pipelines share a text encoder
            else:
                copy = is_folder and not (path.is_symlink() or path.name.startswith("."))
            (copied if copy else left_out).append(path.relative_to(root))
            if copy and path.is_dir():
                visit(path)

    visit(root)
    absent = {Path(path) for path in source.not_downloaded}.difference(copied)
    return copied, sorted(absent.union(left_out))


def check_free(path: Path) -> None:
    """Also removes what killed conversions left, even one that had just made `path`."""
    remove_abandoned(path.parent, _scratch_prefix(path))
    if os.path.lexists(path):
        raise FileExistsError(f"{path} already exists")


def write(
    path: Path, source: Checkpoint, marker: Json, write_file: WriteFile, card: str | None = None
) -> list[Path]:
    """Makes one file, or a folder like the source. Returns the source's paths that it left out.

    `card` is a section for the folder's README.
    """
    check_free(path)
    if path.resolve().is_relative_to(source.path.resolve()):
        raise ValueError(f"{path} is inside {source.path}, and the source is never changed")
    if is_safetensors(path.name):
        with _staged(path) as staged:
            write_file(staged, source.shards, marker)
        return []
    root = source.path if source.path.is_dir() else source.folder
    copied, left_out = _companions(source, root)
    with _staged(path) as staged:
        staged.mkdir()
        for name in copied:
            if (root / name).is_dir():
                (staged / name).mkdir()
            else:
                shutil.copyfile(root / name, staged / name)
        _write_model(staged / source.folder.relative_to(root), source, marker, write_file)
        if card:
            readme.add_section(staged, card)
    return left_out
