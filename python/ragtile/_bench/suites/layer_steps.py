"""The layer suite's jobs that have a backward pass."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import ragtile
from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.harness.compare import Makers
from ragtile._bench.harness.report import OURS
from ragtile._bench.peers import sonic_moe, transformers_layer
from ragtile._bench.problems.layers import Layer

# A layer as a function of `Layer.leaves`.
_Forward = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# The references start from the unquantized weights and activations.
FP8_TOLERANCE = 0.15
_FP4_TOLERANCE = 0.35


class Job(NamedTuple):
    makers: Makers[Layer]
    checked: int  # how many of the layer's references its results are


def _saved_bytes(forward: Callable[[], Tensor]) -> int:
    """What a forward pass leaves allocated on the GPU, besides its result."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    result = forward()
    return torch.cuda.memory_allocated() - before - result.nbytes


def _step(
    layer: Layer, forward: _Forward, leaves: Sequence[Tensor], tolerance: float = FP8_TOLERANCE
) -> Candidate:
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    call = functools.partial(forward, *leaves)

    def run() -> tuple[Tensor, ...]:
        result = call()
        # The routing weights' gradient is timed too, but its rows are too short to check.
        return result.detach(), *torch.autograd.grad(result, trained, layer.dy)[:-1]

    return Candidate(
        run,
        lambda results: [result.flatten(1) for result in results],
        tolerance,
        saved_bytes=lambda: _saved_bytes(call),
    )


def _ours(layer: Layer, cached: bool) -> Candidate:
    leaves = layer.leaves()
    gate_up, down = (ragtile.WeightCache(leaf) if cached else leaf for leaf in leaves[1:3])
    return _step(layer, lambda x, _, __, w: ragtile.moe(x, gate_up, down, layer.ids, w), leaves)


def _ours_frozen(layer: Layer, format: str) -> Candidate:
    gate_up, down = (ragtile.quantize(weight, format) for weight in (layer.gate_up, layer.down))
    return _step(
        layer,
        lambda x, _, __, w: ragtile.moe(x, gate_up, down, layer.ids, w),
        layer.leaves(frozen=True),
        _FP4_TOLERANCE if format.endswith("fp4") else FP8_TOLERANCE,
    )


def _peer(make: Callable[[Layer], _Forward], frozen: bool = False) -> Callable[[Layer], Candidate]:
    return lambda layer: _step(layer, make(layer), layer.leaves(frozen))


PEERS = {
    "SonicMoE": _peer(sonic_moe.bf16),
    "transformers BF16": _peer(transformers_layer.grouped_bf16),
}
_FROZEN_PEERS = {"transformers BF16": _peer(transformers_layer.grouped_bf16, frozen=True)}

JOBS = {
    "step, weights cached": Job({OURS: functools.partial(_ours, cached=True), **PEERS}, 4),
    "step, no cache": Job({OURS: functools.partial(_ours, cached=False), **PEERS}, 4),
    **{
        f"step, frozen {format}": Job(
            {OURS: functools.partial(_ours_frozen, format=format), **_FROZEN_PEERS}, 2
        )
        for format in ("fp8_128x128", "mxfp4", "nvfp4")
    },
}
