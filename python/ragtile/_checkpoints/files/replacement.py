"""Replaces the model in a folder in one step, and leaves the folder's other files alone.

A model is several files, and a rename replaces only one. So each name first becomes a link, through
the link `current`, to its old file. One rename turns `current` to the new files, which then take
the places of their links. Swapping the whole folder would be shorter, but that fails on NFS and at
a mount point, and strands whoever works in the folder.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ragtile._checkpoints.files import layout
from ragtile._checkpoints.files.scratch import (
    CURRENT,
    LINK,
    NEW,
    OLD,
    exclusively_in,
    scratch_in,
    sync,
)


def _files_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


def _family(path: Path) -> Path:
    """The same for a model's one file, its shards and its index, but not for another variant."""
    return path.parent / re.sub(r"-\d+-of-\d+|\.(safetensors|bin|index|json)\b", "", path.name)


def _superseded(folder: Path, new: Collection[Path]) -> Iterator[Path]:
    """The old model's files that a reader would take in place of the new ones, or with them."""
    families = {_family(name) for name in new if layout.holds_weights(name.name)}
    for parent in {family.parent for family in families}:
        for path in (folder / parent).glob("*.safetensors*"):
            if _family(parent / path.name) in families:
                yield parent / path.name
                if layout.is_index(path.name):
                    with suppress(ValueError, FileNotFoundError):  # A broken model is replaced too.
                        yield from (parent / shard for shard in layout.weight_map(path).values())
    if Path(layout.CONFIG) in new:
        yield Path(layout.MODELOPT_CONFIG)


def _link_text(scratch: Path, name: Path) -> Path:
    return Path(os.path.relpath(scratch / CURRENT / name, (scratch.parent / name.parent).resolve()))


def _put_link(scratch: Path, path: Path, text: Path) -> None:
    (scratch / LINK).symlink_to(text)
    (scratch / LINK).replace(path)


def _keep_old(scratch: Path, names: Collection[Path]) -> None:
    for name in names:
        path, kept = scratch.parent / name, scratch / OLD / name
        kept.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # as in the hub's cache
            kept.symlink_to(path.resolve())
        else:
            kept.hardlink_to(path)
    (scratch / CURRENT).symlink_to(OLD)
    sync(scratch / OLD, scratch)


def _settle(scratch: Path) -> None:
    """Replaces each link by the file that it leads to. What the folder holds does not change."""
    for name in _files_in(scratch / OLD) | _files_in(scratch / NEW):
        path = scratch.parent / name
        if path.is_symlink() and path.readlink() == _link_text(scratch, name):
            if path.exists():
                (scratch / CURRENT / name).replace(path)
            else:
                path.unlink()
    sync(scratch.parent)


def _switch(scratch: Path, names: set[Path]) -> None:
    for name in names:
        _put_link(scratch, scratch.parent / name, _link_text(scratch, name))
    sync(scratch.parent)
    _put_link(scratch, scratch / CURRENT, Path(NEW))
    sync(scratch)
    _settle(scratch)


def _move_in(scratch: Path, new: set[Path]) -> None:
    """The file that a reader starts from comes last."""
    for name in sorted(new, key=lambda n: (layout.holds_weights(n.name), layout.is_index(n.name))):
        (scratch / NEW / name).replace(scratch.parent / name)


def _commit(scratch: Path) -> None:
    folder, new = scratch.parent, _files_in(scratch / NEW)
    old = {name for name in (*new, *_superseded(folder, new)) if os.path.lexists(folder / name)}
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    if old:
        try:
            _keep_old(scratch, old)
        except OSError as error:
            raise OSError(
                f"could not make the links that replace the model in {folder} safely ({error}); "
                "it is unchanged, and saving to a new folder needs no links"
            ) from error
        _switch(scratch, old | new)
    else:
        _move_in(scratch, new)


@contextmanager
def replacing(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty folder to save in. If the block raises nothing, its files go to `folder`.

    They replace the model there in one step, and the folder's other files stay.
    """
    with scratch_in(Path(folder).resolve(), ".partial-", _settle) as scratch:
        (scratch / NEW).mkdir()
        yield scratch / NEW
        sync(*(scratch / NEW).rglob("*"), scratch / NEW)
        with exclusively_in(scratch.parent):
            _commit(scratch)
