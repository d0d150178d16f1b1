"""The protocol that every suite follows."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

from ragtile._bench.harness import plots
from ragtile._bench.harness.ceilings import Ceilings, measure_ceilings
from ragtile._bench.harness.report import OURS, Row


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Problem = TypeVar("_Problem", bound=_Named)
_Maker = TypeVar("_Maker")

# The rows, and the figures that the suite adds to the report's summary.
Results = tuple[list[Row], dict[str, float]]


@dataclass(frozen=True)
class Conditions:
    """What all the problems of one run share."""

    device: torch.device
    peers: Collection[str]
    sustained: bool

    @functools.cached_property
    def ceilings(self) -> Ceilings:
        return measure_ceilings(self.device)

    def selected(self, makers: Mapping[str, _Maker]) -> dict[str, _Maker]:
        """Ours, and the peers that were asked for."""
        return {name: make for name, make in makers.items() if name == OURS or name in self.peers}


@dataclass(frozen=True)
class Suite(Generic[_Problem]):
    problems: Callable[[torch.device], Sequence[_Problem]]
    peers: Callable[[torch.device], Collection[str]]
    run: Callable[[Iterable[_Problem], Conditions], Results]
    draw: plots.Draw = plots.speed_ups_by_problem
    # Whether a GPU must be able to run the GEMM, and not only the quantizers.
    needs_gemm: bool = True
    needs_gpu: bool = False
