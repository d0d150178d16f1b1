"""Sizes as people write them, and how much memory the host has left."""

import math
import re
from fractions import Fraction
from numbers import Integral
from pathlib import Path

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
# For each version of cgroups: its folder, its limit, its use, and its name for idle file pages.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text. `24G` and `24 GB` are decimal, and `24GiB` is binary."""
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise ValueError(f"the size is {size!r}; write it as '24GiB', '24G' or '500 MB'")
        number, prefix, is_binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        nbytes = int(Fraction(number) * (1024 if is_binary else 1000) ** power)
    elif isinstance(size, Integral | float) and not isinstance(size, bool) and size % 1 == 0:
        nbytes = int(size)
    else:
        raise TypeError(f"the size is {size!r}; it must be a whole number of bytes, or '24GiB'")
    if not 0 < nbytes < 2**62:
        raise ValueError(f"the size is {size!r}; it must be positive, and under 2^62 bytes")
    return nbytes


def size_text(nbytes: int, *, round_up: bool = False) -> str:
    """Text that `parse_size` reads as at most `nbytes`, or as at least that."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    hundredths = (math.ceil if round_up else math.floor)(Fraction(100 * nbytes, 1024**power))
    return f"{hundredths / 100:g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _field(table: Path, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", table.read_text(), re.MULTILINE)
    return int(match[1]) if match else 0


def free_host_bytes() -> int:
    """A container is killed at its own limit, however much the machine has."""
    free = _field(Path("/proc/meminfo"), "MemAvailable") * 1024
    for folder, limit_file, use_file, idle in _CGROUPS:
        path = Path(folder, limit_file)
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            use = int(Path(folder, use_file).read_text()) - _field(
                Path(folder, "memory.stat"), idle
            )
            free = min(free, max(int(limit) - use, 0))
    return free


def check_host_memory(nbytes: int) -> None:
    """Raises `MemoryError` unless the host has room for experts of this many bytes."""
    if nbytes > (free := free_host_bytes()):
        raise MemoryError(
            f"the experts need {size_text(nbytes, round_up=True)} of host memory, but only "
            f"{size_text(free)} is free; free some, or use a format with fewer bits"
        )
