"""Downloads from the Hugging Face Hub those files of a model that are needed."""

import glob
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import TypeVar

from ragtile._checkpoints.files import layout

_NEITHER = "{} is neither a local file or folder nor"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# These folders hold the model again: for another runtime, or at an earlier step of training.
_COPIES = re.compile(r"original|onnx|openvino|coreml|metal|checkpoint-\d+")
_MEDIA = {".gif", ".jpeg", ".jpg", ".mp4", ".pdf", ".png", ".webp"}
_SETTINGS = (layout.CONFIG, layout.MODELOPT_CONFIG)
_BUSY = (429, 500, 502, 503, 504)
_WAITS, _LONGEST_WAIT = (1, 3), 15  # seconds
_OFFLINE = "downloads are off"

_T = TypeVar("_T")
# Downloads some files, given by their paths in the model's folder.
_Fetch = Callable[[Iterable[PurePath]], None]


def _fetch_needed(
    origin: PurePath, root: Path, files: Collection[PurePath], other_models: bool, fetch: _Fetch
) -> set[PurePath]:
    """Returns the files that it fetched into `root`."""
    names_in: dict[PurePath, list[str]] = defaultdict(list)
    for file in files:
        names_in[file.parent].append(file.name)
    main, components = PurePath(layout.denoiser(root)), layout.components(root)

    def is_used(folder: PurePath) -> bool:
        if not folder.parts:
            return True
        top = folder.parts[0]
        return top in components if components else not _COPIES.fullmatch(top)

    nested = (file.relative_to(main) for file in files if file.is_relative_to(main))
    weights = {main / layout.entry_point(origin / main, names_in[main], nested)}
    for folder, names in names_in.items():
        if other_models and folder.parts and folder != main and is_used(folder):
            chosen = layout.entry_points(names)
            if not chosen and str(folder) in components:
                chosen = [name for name in names if name.endswith((".bin", ".bin.index.json"))]
            weights |= {folder / name for name in chosen}
    indexes = [file for file in weights if layout.is_index(file.name)]
    fetch(indexes)
    for index in indexes:
        weights |= {index.parent / name for name in set(layout.weight_map(root / index).values())}
    needed = weights | {
        file
        for file in files
        if is_used(file.parent) and not (layout.holds_weights(file.name) or file.suffix in _MEDIA)
    }
    fetch(needed)
    return needed


@contextmanager
def _plain_errors(name: str, revision: str | None, offline: bool) -> Iterator[None]:
    """The library's messages are about the network, though the name may be a mistyped path."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    neither = _NEITHER.format(name)
    try:
        yield
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated; ask for access on its page, and log in with `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FileNotFoundError(
            f"{neither} a model on the hub (a private one needs `hf auth login`)"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no revision {revision!r}") from error
    except errors.IncompleteSnapshotError as error:
        raise _download_failed(name, error.__cause__) from error
    except errors.LocalEntryNotFoundError as error:
        model = "a model" if revision is None else f"a model with revision {revision!r}"
        why = _OFFLINE if offline else _unanswered(error.__cause__)
        raise FileNotFoundError(f"{neither} {model} in the hub's cache, and {why}") from error
    except httpx.HTTPError as error:
        raise _download_failed(name, error) from error


def _gist(error: BaseException | None) -> str:
    return " ".join(str(error).split())


def _unanswered(cause: BaseException | None) -> str:
    return f"asking the hub failed ({_gist(cause)})"


def _retried(call: Callable[[], _T], waits: Iterable[int]) -> _T:
    """The library retries a file's download, but not its questions about the model."""
    for wait in waits:
        try:
            return call()
        except OSError as error:
            response = getattr(error.__cause__, "response", getattr(error, "response", None))
            if response is None or response.status_code not in _BUSY:
                raise
            asked = response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else wait)
    return call()


def _check_cached(name: str, root: Path, files: Collection[PurePath], why: str) -> None:
    """The cache's owner chose what is in it, so any whole set of weights will do."""
    main = root / layout.denoiser(root)
    entries = layout.entry_points([path.name for path in main.glob("*")])
    needed = [
        root / file for file in files if file.name in _SETTINGS and root / file.parent == main
    ]
    if len(entries) == 1 and layout.is_index(entries[0]):
        needed += [main / shard for shard in layout.weight_map(main / entries[0]).values()]
    missing = next((path.name for path in needed if not path.exists()), None)
    if any(map(layout.is_numbered_shard, entries)):
        missing = "the index of its shards"
    elif not (entries or any(main.rglob("*.safetensors"))):
        is_listed = not files or any(layout.is_safetensors(file.name) for file in files)
        missing = "its weights" if is_listed else None
    if missing:
        raise FileNotFoundError(
            f"the hub's cache has an incomplete copy of {name}, which lacks {missing}, and {why}"
        )


def _download_failed(name: str, cause: BaseException | None) -> ConnectionError:
    return ConnectionError(
        f"could not download all of {name} ({_gist(cause)}); "
        "with HF_HUB_OFFLINE=1, only the files in the cache are used"
    )


def download(
    name: str,
    subfolder: str,
    other_models: bool,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | Path | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
    instead_of_shard: Callable[[str, PurePath], None] | None = None,
) -> tuple[Path, list[PurePath]]:
    """Returns the model's folder in the hub's cache, and the files that were not downloaded.

    `instead_of_shard` is given the commit and each safetensors file that would be downloaded.
    """
    if not _NAME.fullmatch(name) or layout.holds_weights(name):
        raise FileNotFoundError(f"{_NEITHER.format(name)} a hub name of the form owner/model")
    if find_spec("huggingface_hub") is None:
        raise FileNotFoundError(
            f"{name} is not a local file or folder; if it is a hub name, install ragtile[hub]"
        )
    import huggingface_hub as hf
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
    from huggingface_hub.utils.tqdm import disable_progress_bars

    offline = local_files_only or hf.is_offline_mode()
    api = hf.HfApi()
    why_cached = _OFFLINE if offline else None
    if not offline:
        try:  # At the first refusal, `snapshot_download` would take what is in the cache.
            _retried(partial(api.model_info, name, revision=revision, token=token), _WAITS)
        except (httpx.HTTPError, hf.errors.HFValidationError) as error:
            why_cached = _unanswered(error)

    def snapshot(revision: str | None, files: Iterable[PurePath]) -> Path:
        call = partial(
            hf.snapshot_download,
            name,
            revision=revision,
            token=token,
            cache_dir=cache_dir,
            local_files_only=offline,
            force_download=force_download,
            allow_patterns=[glob.escape((subfolder / file).as_posix()) for file in files],
        )
        return Path(_retried(call, () if why_cached else _WAITS))

    def listing(commit: str) -> list[str]:
        try:
            tree = hf.get_cached_repo_tree(name, revision=commit, cache_dir=cache_dir)
        except hf.errors.CachedRepoTreeNotFoundError:  # the library gave what is in the cache
            ask = partial(api.list_repo_files, name, revision=commit, token=token)
            return [] if why_cached else _retried(ask, _WAITS)
        return [file.path for file in tree]

    # This also finds the revision's commit and its list of files. With no match, it would warn.
    first = () if offline else (layout.CONFIG, layout.PIPELINE_INDEX, "README.md")
    with _plain_errors(name, revision, offline), disable_progress_bars():
        folder = snapshot(revision, map(PurePath, first))
        paths = [PurePath(path) for path in listing(folder.name)]
    root, commit = folder / subfolder, folder.name
    files = [path.relative_to(subfolder) for path in paths if path.is_relative_to(subfolder)]
    if paths and not files:
        raise FileNotFoundError(f"{name} has no folder {subfolder}")
    if why_cached and (offline or not paths):
        _check_cached(name, root, files, why_cached)
        return root, []

    def fetch(files: Iterable[PurePath]) -> None:
        missing = {file for file in files if force_download or not (root / file).exists()}
        with _plain_errors(name, revision, offline):
            if instead_of_shard:
                for shard in [file for file in missing if layout.is_safetensors(file.name)]:
                    instead_of_shard(commit, shard)
                    missing.remove(shard)
            if missing:
                try:
                    snapshot(commit, missing)
                except hf.errors.LocalEntryNotFoundError as error:
                    raise _download_failed(name, error.__cause__) from error

    needed = _fetch_needed(PurePath(name, subfolder), root, files, other_models, fetch)
    return root, sorted(set(files) - needed)
