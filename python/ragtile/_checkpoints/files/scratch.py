"""A folder for unfinished files. If its process is killed, the next one removes it."""

import fcntl
import glob
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# A folder that holds anything else is the user's, whatever its name.
LOCK, NEW, OLD, CURRENT, LINK = _ENTRIES = ("lock", "unfinished", "old", "current", "link")

# Takes what is still needed out of a scratch folder, before that is removed.
Rescue = Callable[[Path], None]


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
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def exclusively_in(folder: Path) -> Iterator[None]:
    """For a few quick steps that another process must not come between."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def sync(*paths: Path) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _owning(scratch: Path) -> Iterator[None]:
    """The system releases the lock when its process dies. NFS shares only those on files."""
    with (scratch / LOCK).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def remove_abandoned(parent: Path, prefix: str, rescue: Rescue = lambda _: None) -> None:
    for scratch in parent.glob(f"{glob.escape(prefix)}*/"):
        # It may be in use, another user's, or gone by now.
        with suppress(BlockingIOError, PermissionError, FileNotFoundError), exclusively_in(parent):
            if not scratch.is_symlink() and all(p.name in _ENTRIES for p in scratch.iterdir()):
                if (scratch / LOCK).exists():
                    with _owning(scratch):
                        rescue(scratch)
                shutil.rmtree(scratch)


@contextmanager
def scratch_in(parent: Path, prefix: str, rescue: Rescue = lambda _: None) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent, prefix, rescue)
    with _exiting_on_signals(), ExitStack() as stack:
        stack.callback(remove_abandoned, parent, prefix, rescue)  # this one too, once released
        with exclusively_in(parent):
            scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            stack.enter_context(_owning(scratch))
        yield scratch
