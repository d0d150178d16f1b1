"""A model of the hub whose shards are sparse files that hold little but their headers."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePath

from ragtile._checkpoints.files import hub, layout

# The readers need the values of these small tensors to tell what a quantized weight is.
_TELLING = (".weight_shape", ".weight_zero_point", "g_idx", ".qzeros", ".comfy_quant")
_CONNECTIONS = 8
_LARGEST_HEADER = 10**8  # as in safetensors


def _download_range(url: str, start: int, end: int) -> bytes:
    from huggingface_hub import utils

    headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}  # type: ignore[attr-defined]
    with utils.http_stream_backoff("GET", url, headers=headers, follow_redirects=True) as answer:  # type: ignore[attr-defined]
        utils.hf_raise_for_status(answer)  # type: ignore[attr-defined]
        if answer.status_code != 206:
            raise ConnectionError(f"the hub does not send parts of {url}; download the model first")
        return bytes(answer.read())


def _joined(ranges: list[list[int]]) -> Iterator[list[int]]:
    """Ranges that touch become one."""
    run: list[int] = []
    for start, end in sorted(ranges):
        if run and run[1] != start:
            yield run
            run = []
        run = [run[0] if run else start, end]
    yield from filter(None, [run])


def _write_shard(path: Path, read: Callable[[int, int], bytes]) -> None:
    length = read(0, 8)
    origin = 8 + int.from_bytes(length, "little")
    if origin > _LARGEST_HEADER:
        raise ValueError(f"{path.name} is not a safetensors file")
    text = read(8, origin)
    entries = layout.parse_object(text, f"the header of {path.name}")
    places = {name: own["data_offsets"] for name, own in entries.items() if name != "__metadata__"}
    ranges = list(_joined([own for name, own in places.items() if name.endswith(_TELLING)]))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, ThreadPoolExecutor(_CONNECTIONS) as pool:
        file.write(length + text)
        parts = pool.map(lambda own: read(origin + own[0], origin + own[1]), ranges)
        for (start, _), part in zip(ranges, parts, strict=True):
            file.seek(origin + start)
            file.write(part)
        file.truncate(origin + max((end for _, end in places.values()), default=0))


def sketch(name: str, folder: Path) -> None:
    """Fills the folder. Shards that are in the hub's cache are linked, like the small files."""

    def write_shard(commit: str, file: PurePath) -> None:
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(name, file.as_posix(), revision=commit)
        _write_shard(folder / file, partial(_download_range, url))

    root, _ = hub.download(name, "", other_models=False, instead_of_shard=write_shard)
    shutil.copytree(root, folder, copy_function=os.symlink, dirs_exist_ok=True)
