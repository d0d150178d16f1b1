"""What the device can do at best, measured with PyTorch's kernels."""

from dataclasses import dataclass
from functools import partial

import torch

from ragtile._bench.harness.timing import Calls, measure


@dataclass(frozen=True)
class Ceilings:
    read_bytes_per_second: float
    flops: float

    def floor_microseconds(self, flops: int, least_bytes: int) -> float:
        return max(flops / self.flops, least_bytes / self.read_bytes_per_second) * 1e6

    def summary(self) -> dict[str, float]:
        return {
            "ceiling, reading memory (GB/s)": self.read_bytes_per_second / 1e9,
            "ceiling, dense matmul (GFLOP/s)": self.flops / 1e9,
        }


def _read_rate(device: torch.device) -> float:
    values = torch.randn(2**30 if device.type == "cuda" else 2**27, device=device)
    rows = values.view(-1, 2**14)
    timings = measure({"whole": [values.sum], "rows": [lambda: rows.sum(1)]}, device)
    return values.nbytes / min(timing.median for timing in timings.values()) * 1e6


def _matmul_rate(device: torch.device) -> float:
    """Dense FP8 with one scale and fast accumulation, or else BF16. A CPU also tries FP32."""
    size = 8192 if device.type == "cuda" else 1024
    a, b = (torch.randn(size, size, device=device) for _ in range(2))
    calls: dict[str, Calls] = {}
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
        a, b = ((x * (448 / x.abs().max())).to(torch.float8_e4m3fn) for x in (a, b))
        one = torch.ones((), device=device)
        calls["FP8"] = [
            partial(
                torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
            )
        ]
    else:
        calls["BF16"] = [partial(torch.mm, a.bfloat16(), b.bfloat16().T)]
    if device.type == "cpu":
        calls["FP32"] = [partial(torch.mm, a, b.T)]
    return 2 * size**3 / min(timing.median for timing in measure(calls, device).values()) * 1e6


def measure_ceilings(device: torch.device) -> Ceilings:
    return Ceilings(_read_rate(device), _matmul_rate(device))
