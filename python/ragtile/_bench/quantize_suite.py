"""Checks and times the quantizers beside a plain cast, which moves about the same bytes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch

import ragtile
from ragtile._bench.candidate import Unavailable, WrongResult
from ragtile._bench.report import OURS, Report, Row
from ragtile._bench.timing import Calls, input_sets, measure
from ragtile._formats import FORMATS
from ragtile._machine import describe

_COMFY_FORMATS = ("mxfp8", "nvfp4")
# Rounding leaves a row of normal values about 2.7% off in FP8, and 10 to 13% in FP4.
_TOLERANCES = {1: 0.04, 2: 0.16}


@dataclass(frozen=True)
class Job:
    direction: str
    format: str
    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"{self.direction}-{self.format}-{self.rows}x{self.columns}"


def jobs(device: torch.device) -> list[Job]:
    shapes = [(256, 1024), (4096, 4096)]
    if device.type == "cuda":
        shapes += [(4097, 4112), (16384, 7168)]
    return [
        Job(direction, format, *shape)
        for shape, direction, format in itertools.product(
            shapes, ("quantize", "dequantize"), FORMATS
        )
    ]


class _Tensors:
    """One input set. Formats that comfy-kitchen has are laid out as it lays them out."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.x = torch.randn(job.rows, job.columns, dtype=torch.bfloat16, device=device)
        self.cast = self.x.to(torch.float8_e4m3fn)
        nvfp4 = job.format == "nvfp4"
        self.quantize = functools.partial(
            ragtile.quantize,
            self.x,
            job.format,
            global_scale=self.x.abs().max().float() / 2688 if nvfp4 else None,
            scale_layout="swizzled" if job.format in _COMFY_FORMATS else "row_major",
            nibble_order="high_first" if nvfp4 else "low_first",
        )
        self.q = self.quantize()


def _ours(job: Job, tensors: _Tensors) -> Callable[[], object]:
    if job.direction == "quantize":
        return tensors.quantize
    return lambda: ragtile.dequantize(tensors.q)


def _cast(job: Job, tensors: _Tensors) -> Callable[[], object]:
    if job.direction == "quantize":
        return lambda: tensors.x.to(torch.float8_e4m3fn)
    return lambda: tensors.cast.to(torch.bfloat16)


def _comfy_kitchen(job: Job, tensors: _Tensors) -> Callable[[], object]:
    """Whichever of its own backends it picks."""
    try:
        import comfy_kitchen
    except ImportError as error:
        raise Unavailable(str(error)) from error
    if job.format not in _COMFY_FORMATS or job.rows % 32 or job.columns % 32:
        raise Unavailable("it has only mxfp8 and nvfp4, and pads ragged shapes")
    q = tensors.q
    global_scale = [] if q.global_scale is None else [q.global_scale]
    inputs = [tensors.x, *global_scale]
    if job.direction == "dequantize":
        inputs = [q.data, *global_scale, q.scales]
    return functools.partial(getattr(comfy_kitchen, f"{job.direction}_{job.format}"), *inputs)


Makers = Mapping[str, Callable[[Job, _Tensors], Callable[[], object]]]
PEERS: Makers = {"cast": _cast, "comfy-kitchen": _comfy_kitchen}


def _check(name: str, job: Job, tensors: _Tensors, result: object) -> None:
    if isinstance(result, tuple):
        q = tensors.q
        result = ragtile.Quantized(
            result[0],
            result[1].view(q.scales.dtype),
            q.format,
            global_scale=q.global_scale,
            scale_layout=q.scale_layout,
            nibble_order=q.nibble_order,
        )
    if isinstance(result, ragtile.Quantized):
        result = ragtile.dequantize(result)
    assert isinstance(result, torch.Tensor)
    exact = tensors.x.float()
    worst = float(((result.float() - exact).norm(dim=1) / exact.norm(dim=1)).max())
    if not worst <= _TOLERANCES[FORMATS[job.format].per_byte]:
        raise WrongResult(f"{name} on {job.name}: a row is off by {worst:.2%} of its norm")


def _compare(job: Job, peers: Makers, device: torch.device, sustained: bool) -> Row:
    torch.manual_seed(0)
    # Packed FP4 is the smallest input, at half a byte an element.
    count = input_sets(
        job.rows * job.columns // (2 if job.direction == "dequantize" else 1), device
    )
    sets = [_Tensors(job, device) for _ in range(count)]
    row = Row(job.name, {}, problem=vars(job))
    calls: dict[str, Calls] = {}
    for name, make in {OURS: _ours, **peers}.items():
        try:
            calls[name] = [make(job, tensors) for tensors in sets]
        except Unavailable as reason:
            row.unavailable[name] = str(reason)
        else:
            _check(name, job, sets[0], calls[name][0]())
    row.microseconds = measure(calls, device, sustained)
    moved = sets[0].x.nbytes + sets[0].q.data.nbytes + sets[0].q.scales.nbytes
    row.figures["ragtile (GB/s)"] = moved / row.microseconds[OURS].median / 1e3
    return row


def run(selected: Iterable[Job], peers: Makers, device: torch.device, sustained: bool) -> Report:
    rows = [_compare(job, peers, device, sustained) for job in selected]
    return Report("quantize", describe(device), rows)
