"""Stops a process at each of its changes to the file system in turn."""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

_CREATING = ("open", "os.mkdir", "os.symlink", "os.link")
_CHANGING = (*_CREATING, "os.rename", "os.remove", "os.rmdir", "os.truncate")


def _stop_at(number, how):
    count = itertools.count()

    def hook(event, arguments):
        if event not in _CHANGING or (event == "open" and not arguments[2] & os.O_CREAT):
            return
        if how == "kill":
            if next(count) == number:
                os.kill(os.getpid(), signal.SIGKILL)
        elif event in _CREATING:
            made = arguments[1 if "link" in event else 0]
            if not os.path.lexists(made) and next(count) >= number:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(hook)


def interrupted(work, template, how):
    """Runs `work(folder)` on copies of `template`, each stopped one change later than the last.

    `how` is `kill`, or `full` for a disk with no more room. Returns the folders, of which only the
    last had its work finished. It forks, so call it in a process that has no threads and no GPU.
    """
    folders = []
    while True:
        number = len(folders)
        folders.append(Path(f"{template}-{how}-{number}"))
        shutil.copytree(template, folders[-1])
        if not (child := os.fork()):
            status = 1
            try:
                _stop_at(number, how)
                work(folders[-1])
                status = 0
            except (OSError, AssertionError) as error:
                status = 2 if os.strerror(errno.ENOSPC) in str(error) else 1
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            return folders
        assert status == (-signal.SIGKILL if how == "kill" else 2)
