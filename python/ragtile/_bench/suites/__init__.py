"""Every suite, by the name that `--suite` takes."""

from typing import Any

from ragtile._bench.harness.suite import Suite
from ragtile._bench.suites import dense, gemm, layer, microscaled, quantize, tokens, training

SUITES: dict[str, Suite[Any]] = {
    "gemm": gemm.SUITE,
    "quantize": quantize.SUITE,
    "paper": gemm.PAPER,
    "unseen": gemm.UNSEEN,
    "edges": gemm.EDGES,
    "training": training.SUITE,
    "layer": layer.SUITE,
    "microscaled": microscaled.SUITE,
    "tokens": tokens.SUITE,
    "dense": dense.SUITE,
}
