"""Tells whether anything may have written to a tensor's memory.

A tensor's version misses writes through `.data`, by fused optimizers and by other libraries'
kernels. But those ask PyTorch for a pointer to write to. A storage that is marked as copy-on-write
notices that request, and with no other owner it only drops the mark. PyTorch's own foreach kernels
for GPUs are the exception: they write through a pointer that they asked for only to read.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

# Weights may share a storage, so a dropped mark is counted here for all of them.
_COUNTS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_LOCK = threading.RLock()


def write_count(tensor: Tensor) -> int | None:
    """A number that grows after a write. None if others can write without asking PyTorch."""
    storage = tensor.untyped_storage()
    if not storage.resizable():  # It is mapped from a file, or shared with NumPy.
        return None
    with _LOCK:
        if storage not in _COUNTS or not torch._C._is_cow_tensor(tensor):
            if not _mark(tensor):
                return None
            _COUNTS[storage] = _COUNTS.get(storage, 0) + 1
        return _COUNTS[storage]


@contextlib.contextmanager
def only_reading(tensor: Tensor) -> Iterator[None]:
    """If our own reads counted, two caches of one storage would set each other off."""
    with _LOCK:
        is_marked = write_count(tensor) is not None
        yield
        if is_marked:
            _mark(tensor)


def _mark(tensor: Tensor) -> bool:
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # It is pinned, or shared between processes.
        return False
    return True
