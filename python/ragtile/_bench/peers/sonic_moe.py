"""SonicMoE's BF16 layer, where it can be imported."""

from collections.abc import Callable

import torch
from torch import Tensor

from ragtile._bench.harness.candidate import Unavailable
from ragtile._bench.problems.layers import TOP_K, Layer


def bf16(layer: Layer) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """As a function of the layer's leaves."""
    if not layer.hidden.is_cuda:
        raise Unavailable("it needs a GPU")
    try:
        import sonicmoe
        from sonicmoe.enums import ActivationType
    except ImportError as error:
        raise Unavailable(str(error)) from error

    ids = layer.ids.int().flatten()
    tokens = torch.arange(len(ids), dtype=torch.int32, device=ids.device) // TOP_K

    def forward(hidden: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
        result: Tensor = sonicmoe.moe_general_routing_inputs(
            *(hidden, weights.flatten(), tokens, ids),
            *(gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None),
            E=layer.problem.experts,
            stream_id=torch.cuda.current_stream().cuda_stream,
            activation_type=ActivationType.SWIGLU,
            concat_layout=True,
        )[0]
        return result

    return forward
