"""What the plug-ins for inference engines share: their switches, their checks and their log."""

import contextlib
import functools
import importlib
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import ragtile
from ragtile.integrations._pool import parsed_size

EXPERT_CACHE = "RAGTILE_EXPERT_CACHE"
FP8_ACTIVATIONS = "RAGTILE_FP8_ACTIVATIONS"
PORTABLE_KERNELS = "RAGTILE_PORTABLE_KERNELS"
BF16 = "bfloat16"  # as the format of weights that are not quantized


class CannotServeError(Exception):
    """A layer must stay with the engine. The message is the reason."""


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{variable} is {value!r}; it must be 0 or 1")
    return value == "1"


def expert_cache_bytes() -> int | None:
    size = os.environ.get(EXPERT_CACHE, "")
    return None if size in ("", "0") else parsed_size(EXPERT_CACHE, size)


@contextlib.contextmanager
def needing_hooks(switch: str, engine: str, tested: str) -> Iterator[None]:
    version = importlib.import_module(engine.lower()).__version__
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"{switch} is {os.environ[switch]}, but {engine} {version} lacks a hook that ragtile "
            f"{ragtile.__version__} needs: {error}. Install {engine} {tested}, or unset {switch}."
        ) from error


@functools.cache
def _subclass(ours: type, theirs: type) -> type:
    return type(theirs.__name__, (ours, theirs), {})


def take_over(method: Any, ours: type) -> None:
    """Puts `ours` before the method's class, whose name stays because weight loaders test it."""
    if not isinstance(method, ours):  # layers may share one
        method.__class__ = _subclass(ours, method.__class__)


def takes_block_fp8(weight_format: str, activation_format: str) -> bool:
    """Whether a dispatcher may hand the layer rows that it has quantized by blocks."""
    return activation_format != BF16 and ragtile.supports("fp8_1x128", weight_format, "cpu")


def activation_format(
    weight_format: str, device: torch.device | str, *, any_kernels: bool = False
) -> str:
    """What multiplies these weights: `fp8_1x128`, `fp8_per_token` or `bfloat16`."""
    rows = "fp8_1x128" if weight_format.startswith("fp8") else BF16
    if is_on(FP8_ACTIVATIONS) and ragtile.supports("fp8_per_token", weight_format, "cpu"):
        rows = "fp8_per_token"
    if not ragtile.supports(rows, weight_format, device):
        raise CannotServeError(
            f"this build cannot multiply {weight_format} weights on {device}; see `ragtile info`"
        )
    if ragtile.gemm_kernels(device) == "portable" and not (any_kernels or is_on(PORTABLE_KERNELS)):
        raise CannotServeError(
            f"{device} would run the portable kernels, whose speed there is unmeasured; "
            f"set {PORTABLE_KERNELS}=1 to use them"
        )
    return rows


def check_alignment(weight_format: str, hidden: int, intermediate: int) -> None:
    """Rows that are not 16-byte aligned would be copied by every call."""
    multiple = 8 if weight_format == BF16 else 16 if weight_format.startswith("fp8") else 32
    if hidden % multiple or intermediate % multiple:
        raise CannotServeError(
            f"H is {hidden} and I is {intermediate} on each rank; both must be multiples of "
            f"{multiple} for {weight_format}"
        )


def _ranges(numbers: list[int]) -> str:
    by_offset = itertools.groupby(enumerate(sorted(numbers)), lambda item: item[1] - item[0])
    runs = [[number for _, number in run] for _, run in by_offset]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def abbreviate(names: Iterable[str]) -> str:
    """Joins names that differ in their first index, as in `layers.{0-2,5}.mlp`."""
    families: dict[tuple[str, str], list[int]] = {}
    others = []
    for name in dict.fromkeys(names):
        if match := re.fullmatch(r"(.*?\.)(\d+)(\..*|)", name):
            families.setdefault((match[1], match[3]), []).append(int(match[2]))
        else:
            others.append(name)
    joined = [
        f"{head}{{{_ranges(indices)}}}{tail}" if len(indices) > 1 else f"{head}{indices[0]}{tail}"
        for (head, tail), indices in families.items()
    ]
    return ", ".join(joined + others)


class Log:
    """Says what runs where, in a line for each kind of layer and each reason to decline one."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        # An engine configures only its own loggers, so another name would print nothing.
        self._logger = logging.getLogger(f"{engine.lower()}.ragtile")
        self._served: dict[str, dict[str, list[str]]] = {}
        self._reasons: set[str] = set()

    def info(self, message: str) -> None:
        self._logger.info("%s", message)

    def serve(self, what: str, layer: str, weights: str = "", activations: str = "") -> None:
        rows = "BF16" if activations == BF16 else "FP8"
        formats = f" ({weights} weights, {rows} activations)" if weights else ""
        self._served.setdefault(what, {}).setdefault(formats, []).append(layer)

    def decline(self, layer: str, reason: CannotServeError) -> None:
        if str(reason) not in self._reasons:
            self._reasons.add(str(reason))
            self._logger.warning(
                "ragtile leaves %s, and later layers like it, to %s: %s",
                layer,
                self._engine,
                reason,
            )

    def summarize(self) -> None:
        """Each expert layer calls this once it is loaded. The first finds the whole model built."""
        for what, kinds in self._served.items():
            count = sum(map(len, kinds.values()))
            layers = "; ".join(abbreviate(names) + formats for formats, names in kinds.items())
            plural = "" if count == 1 else "s"
            self.info(f"ragtile {ragtile.__version__} runs {count} {what}{plural}: {layers}")
        self._served.clear()
