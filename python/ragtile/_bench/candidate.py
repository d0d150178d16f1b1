from collections.abc import Callable
from dataclasses import dataclass

import torch

# The accuracy that ragtile promises for a row, as a share of its norm.
PROMISED_ERROR = 0.004


class Unavailable(Exception):
    """A peer cannot run this problem here. The report shows the reason."""


class WrongResult(Exception):
    """A result failed its check, so its time would mean nothing."""


@dataclass(frozen=True)
class Candidate:
    """One way to multiply one set of operands."""

    run: Callable[[], torch.Tensor]
    live_rows: Callable[[torch.Tensor], torch.Tensor] = lambda result: result
    tolerance: float = PROMISED_ERROR

    def checked_result(self, name: str, reference: torch.Tensor) -> torch.Tensor:
        result = self.live_rows(self.run())
        errors = (result - reference).norm(dim=1) / reference.norm(dim=1)
        wrong = ~(errors <= self.tolerance)
        if wrong.any():
            row = int(wrong.nonzero()[0])
            raise WrongResult(f"{name}: row {row} is off by {float(errors[row]):.2%} of its norm")
        return result
