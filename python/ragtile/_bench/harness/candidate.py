from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# The accuracy that ragtile promises for a row, as a share of its norm.
PROMISED_ERROR = 0.004


class Unavailable(Exception):
    """A peer cannot run this problem here. The report shows the reason."""


class WrongResult(Exception):
    """A result failed its check, so its time would mean nothing."""


def row_errors(result: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Each row's error, as a share of the reference row's norm."""
    errors: torch.Tensor = (result - reference).norm(dim=-1) / reference.norm(dim=-1)
    return errors.flatten()


@dataclass(frozen=True)
class Candidate:
    """One way to do a job on one set of inputs."""

    run: Callable[[], object]
    # Turns what `run` returns into the rows of each reference. It is not timed.
    as_rows: Callable[[Any], torch.Tensor | Sequence[torch.Tensor]] = lambda result: result
    tolerance: float = PROMISED_ERROR
    # With this, a wrong result is reported beside the time and does not end the run.
    known_fault: str = ""
    # Measures what its forward pass keeps for the backward pass, on a GPU.
    saved_bytes: Callable[[], int] | None = None

    def checked_results(self, name: str, references: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        rows = self.as_rows(self.run())
        results = [rows] if isinstance(rows, torch.Tensor) else list(rows)
        for result, reference in zip(results, references, strict=True):
            errors = row_errors(result, reference)
            wrong = ~(errors <= self.tolerance)
            if wrong.any():
                row = int(wrong.nonzero()[0])
                share = float(errors[row])
                raise WrongResult(f"{name}: row {row} is off by {share:.2%} of its norm")
        return results
