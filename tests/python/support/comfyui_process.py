"""Runs ComfyUI in a process of its own, because importing it replaces comfy-kitchen's layouts."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest

VARIABLE = "COMFYUI_PATH"


def _start(folder):
    sys.path.append(folder)
    importlib.import_module("comfy.cli_args").args.cpu = True


def _call(function, arguments):
    return getattr(importlib.import_module("inside_comfyui"), function)(*arguments)


@contextmanager
def running_comfyui():
    """Gives a way to call the functions of `inside_comfyui` by name. No server is started."""
    if not (folder := os.environ.get(VARIABLE)):
        pytest.skip(f"needs a checkout of ComfyUI, named by {VARIABLE}")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_start, initargs=(folder,)) as pool:
        yield lambda function, *arguments: pool.submit(_call, function, arguments).result()
