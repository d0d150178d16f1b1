"""The protocol that every suite follows."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch

from ragtile._bench.harness import plots
from ragtile._bench.harness.ceilings import Ceilings, measure_ceilings
from ragtile._bench.harness.report import OURS, Row


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Problem = TypeVar("_Problem", bound=_Named)
_Maker = TypeVar("_Maker")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Conditions:
    """What all the problems of one run share."""

    device: torch.device
    peers: Collection[str]
    sustained: bool
    # All of the run's, for a suite that prepares them ahead.
    problems: Sequence[Any] = ()
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    @functools.cached_property
    def ceilings(self) -> Ceilings:
        return measure_ceilings(self.device)

    def selected(self, makers: Mapping[str, _Maker]) -> dict[str, _Maker]:
        """Ours, and the peers that were asked for."""
        return {name: make for name, make in makers.items() if name == OURS or name in self.peers}

    def shared(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Makes one value for consecutive problems with this key, such as their weights."""
        if key not in self._kept:
            self._kept.clear()  # first, so that memory never holds both
            self._kept[key] = make()
        value: _Value = self._kept[key]
        return value


@dataclass(frozen=True)
class Suite(Generic[_Problem]):
    problems: Callable[[torch.device], Sequence[_Problem]]
    peers: Callable[[torch.device], Collection[str]]
    # Checks and times one problem.
    rows: Callable[[_Problem, Conditions], list[Row]]
    # What the suite adds to the report's summary.
    summary: Callable[[Sequence[Row], Conditions], dict[str, float]] = lambda _rows, _conditions: {}
    draw: plots.Draw = plots.speed_ups_by_problem
    needs_gpu: bool = False
    needs_package: str | None = None
