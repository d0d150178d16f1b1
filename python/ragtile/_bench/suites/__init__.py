"""Every suite, by the name that `--suite` takes."""

from typing import Any

from ragtile._bench.harness.suite import Suite
from ragtile._bench.suites import (
    bandwidth,
    dense,
    expert_cache,
    fp8_rows,
    gemm,
    interfaces,
    jobs,
    layer,
    microscaled,
    quantize,
    serving,
    tokens,
    training,
)

SUITES: dict[str, Suite[Any]] = {
    "gemm": gemm.SUITE,
    "quantize": quantize.SUITE,
    "quantize-variants": quantize.VARIANTS,
    "paper": gemm.PAPER,
    "unseen": gemm.UNSEEN,
    "edges": gemm.EDGES,
    "training": training.SUITE,
    "layer": layer.SUITE,
    "microscaled": microscaled.SUITE,
    "fp8-rows": fp8_rows.SUITE,
    "tokens": tokens.SUITE,
    "dense": dense.SUITE,
    "bandwidth": bandwidth.SUITE,
    "expert-cache": expert_cache.SUITE,
    "serving": serving.SUITE,
    "jobs": jobs.SUITE,
    "interfaces": interfaces.SUITE,
}
