"""Sizes the expert cache of a model, and says before anything loads why it cannot have one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ragtile import ExpertCache, Quantized

size_text = ExpertCache.size_text

_SUGGESTED_SHARE = 0.8  # of the room, which activations and the KV cache need too


class LayerShape(NamedTuple):
    """The stacks are on the meta device."""

    gate_up: Quantized | Tensor
    down: Quantized | Tensor
    top_k: int

    @property
    def experts(self) -> int:
        return self.down.shape[0]

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes


def parsed_size(option: str, size: int | str) -> int:
    try:
        return ExpertCache.parse_size(size)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{option} is not a size: {error}") from None


def free_bytes(device: torch.device) -> int | None:
    """None for the CPU, whose pool is a part of the host's memory."""
    if device.type != "cuda":
        return None
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _size_for(layers: Sequence[LayerShape], experts: int) -> int:
    return max(ExpertCache.size_for(layer.gate_up, layer.down, experts) for layer in layers)


def check_host_memory(option: str, layers: Sequence[LayerShape], ranks: int = 1) -> None:
    """Each of the host's `ranks` holds these layers, and one of them twice while it is copied."""
    sizes = [layer.nbytes for layer in layers]
    try:
        ExpertCache.check_host_memory(ranks * (sum(sizes) + max(sizes)))
    except MemoryError as error:
        raise MemoryError(
            f"{option} keeps all the experts in host memory, whatever the pool's size: {error}"
        ) from None


def size_of_all(layers: Sequence[LayerShape]) -> int:
    return _size_for(layers, sum(layer.experts for layer in layers))


def _least_size(layers: Sequence[LayerShape]) -> tuple[int, int]:
    """Also how many experts it is for."""
    top_k = max(min(layer.top_k, layer.experts) for layer in layers)
    return _size_for(layers, top_k), top_k


def check_size(option: str, nbytes: int, layers: Sequence[LayerShape]) -> None:
    least, top_k = _least_size(layers)
    if nbytes < least:
        raise ValueError(
            f"{option} is {nbytes:,} bytes, too few for the {top_k} experts that a token takes in "
            f"a layer; give it {size_text(least, round_up=True)} or more"
        )


def make_cache(
    option: str, nbytes: int, layers: Sequence[LayerShape], device: torch.device, room: int | None
) -> ExpertCache:
    """`room` is what the rest of the model leaves."""
    least, top_k = _least_size(layers)
    enough = size_text(least, round_up=True)
    if room is not None and room < least:
        raise MemoryError(
            f"{option} needs {enough} for the {top_k} experts that a token takes in a layer, but "
            f"the rest of the model leaves {size_text(max(room, 0))} on {device}"
        )
    check_size(option, nbytes, layers)
    if room is not None and nbytes > room:
        suggested = int(room * _SUGGESTED_SHARE)
        raise MemoryError(
            f"{option} takes {size_text(nbytes, round_up=True)}, but the rest of the model leaves "
            f"{size_text(room)} on {device}, for the pool, the activations and the KV cache; "
            f"try {size_text(suggested) if suggested > 1.1 * least else enough}"
        )
    return ExpertCache(nbytes, device)


def share_in_words(cache: ExpertCache, layers: Sequence[LayerShape]) -> str:
    experts, host_bytes = sum(each.experts for each in layers), sum(each.nbytes for each in layers)
    held = min(cache.slots, experts)
    return (
        f"ragtile's expert cache of {size_text(cache.nbytes, round_up=True)} holds {held:,} of "
        f"{experts:,} experts ({held / experts:.0%}), which take "
        f"{size_text(host_bytes, round_up=True)} of host memory"
    )
