"""Writes a result so that it appears whole or not at all."""

import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ragtile._checkpoints import companions
from ragtile._checkpoints.files import Checkpoint
from ragtile._checkpoints.layout import CONFIG, WEIGHTS, Json, is_safetensors

# The second is what early versions of compressed-tensors wrote.
_MARKER_KEYS = ("quantization_config", "compression_config")

# Writes the tensors of some shards to a file, with a marker inside. Returns each one's size.
WriteFile = Callable[[Path, Sequence[Path], Json], dict[str, int]]


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By default these signals end the process at once, and nothing is cleaned up."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    # One that is ignored, as under nohup, or that the caller handles, stays so.
    fatal = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]

    def handle_with(handler: signal.Handlers | Callable[[int, object], None]) -> None:
        for number in fatal:
            signal.signal(number, handler)

    def stop(number: int, frame: object) -> None:
        handle_with(signal.SIG_IGN)  # a second signal would interrupt the clean-up
        raise SystemExit(128 + number)

    handle_with(stop)
    try:
        yield
    finally:
        handle_with(signal.SIG_DFL)


@contextmanager
def _staged(destination: Path) -> Iterator[Path]:
    """A path to write, which is renamed to `destination` if the block raises nothing."""
    parent = destination.parent
    parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{destination.name}.partial-"
    with _exiting_on_signals(), tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as scratch:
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
    if config := _without_markers(source.config) | marker:
        _write_json(folder / CONFIG, config)


def is_one_file(path: Path) -> bool:
    return is_safetensors(path.name)


def check_free(path: Path) -> None:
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
