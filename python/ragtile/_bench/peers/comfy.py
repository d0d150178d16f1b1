"""comfy-kitchen's quantizers, where it can be imported. It picks its own backend."""

import functools

import torch

import ragtile
from ragtile._bench.harness.candidate import Candidate, Unavailable
from ragtile._bench.problems.conversions import COMFY_FORMATS, Tensors


def convert(tensors: Tensors) -> Candidate:
    try:
        import comfy_kitchen
    except ImportError as error:
        raise Unavailable(str(error)) from error
    problem, q = tensors.problem, tensors.q
    if problem.format not in COMFY_FORMATS or problem.rows % 32 or problem.columns % 32:
        raise Unavailable("it has only mxfp8 and nvfp4, and pads ragged shapes")
    function = getattr(comfy_kitchen, f"{problem.direction}_{problem.format}")
    global_scale = [] if q.global_scale is None else [q.global_scale]
    if problem.direction == "dequantize":
        run = functools.partial(function, q.data, *global_scale, q.scales)
        return Candidate(run, tolerance=problem.tolerance)

    def decode(result: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        data, scales = result
        theirs = ragtile.Quantized(
            data,
            scales.view(q.scales.dtype),
            q.format,
            global_scale=q.global_scale,
            scale_layout=q.scale_layout,
            nibble_order=q.nibble_order,
        )
        return ragtile.dequantize(theirs)

    return Candidate(
        functools.partial(function, tensors.x, *global_scale), decode, problem.tolerance
    )
