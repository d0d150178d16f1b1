"""Decides which of the files around the source's weights go to a destination folder."""

from pathlib import Path
from typing import NamedTuple

from ragtile._checkpoints import layout
from ragtile._checkpoints.files import Checkpoint

# These say how the source is quantized, so a reader would misread our weights by them.
_MARKER_FILES = ("hf_quant_config.json",)


class Companions(NamedTuple):
    """`copied` and `left_out` are relative to `root`, and folders come before their files."""

    root: Path
    copied: list[Path]
    left_out: list[Path]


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


def find(source: Checkpoint) -> Companions:
    is_folder = source.path.is_dir()
    root = source.path if is_folder else source.folder
    found = Companions(root, [], [])
    # A lone file may be among unrelated ones, unless its name and a config make it the model's.
    if not (
        is_folder or source.index or (source.config and layout.is_usual_file(source.path.name))
    ):
        return found
    rewritten = {*source.shards, source.index, source.folder / layout.CONFIG}
    markers = {source.folder / name for name in _MARKER_FILES}
    components = layout.components(root) if is_folder else []

    def visit(folder: Path) -> None:
        for path in sorted(set(filter(layout.is_present, folder.iterdir())) - rewritten):
            if not path.is_dir():
                copy = path not in markers and not _is_other_copy(path, source, root, components)
            elif folder == root and path.name in components:
                copy = True  # even through a link, which is how pipelines share a text encoder
            else:
                copy = is_folder and not (path.is_symlink() or path.name.startswith("."))
            (found.copied if copy else found.left_out).append(path.relative_to(root))
            if copy and path.is_dir():
                visit(path)

    visit(root)
    absent = {Path(path) for path in source.not_downloaded}.difference(found.copied)
    return found._replace(left_out=sorted(absent.union(found.left_out)))
