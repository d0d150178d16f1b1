"""`ExpertCache`: experts in host memory, and a pool on the device for the recent ones."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ragtile import _native
from ragtile._functional import memory
from ragtile._functional.machine import gemm_kernels
from ragtile._functional.weights import Weights
from ragtile._ops.operand import Operand, from_frozen, from_plain
from ragtile._tensor.formats import FP8_1X128, aligned_copy, empty_aligned
from ragtile._tensor.quantized import Quantized, parts_of, weight_format
from ragtile._tensor.rearrange import in_default_layout

Stack = Quantized | Tensor


def _map(stack: Stack, change: Callable[[int, Tensor], Tensor]) -> Stack:
    """`change` gets each part with its place in an operand."""
    if isinstance(stack, Tensor):
        return change(0, stack)
    places = parts_of(stack.format)
    parts = {name: change(places.index(name), part) for name, part in stack._parts().items()}
    return stack._with_parts(**parts)


def _compact(name: str, stack: Stack) -> Stack:
    """C++ copies each matrix with its gaps, and an update must have the same ones."""
    format = weight_format(name, stack)
    if len(stack.shape) != 3:
        raise ValueError(f"{name} has shape {list(stack.shape)}; it must be [E, N, K]")

    def without_gaps(place: int, part: Tensor) -> Tensor:
        if place == 0:
            strides = empty_aligned(part.shape, part.dtype, torch.device("meta")).stride()
            return part if part.stride()[1:] == strides[1:] else aligned_copy(part, part.device)
        is_per_channel = format == FP8_1X128 and part.stride(-1) == 0
        return (part[..., :1] if is_per_channel else part).contiguous()

    return _map(
        stack.detach() if isinstance(stack, Tensor) else in_default_layout(stack), without_gaps
    )


def _operand(name: str, stack: Stack) -> Operand:
    return from_plain(stack) if isinstance(stack, Tensor) else from_frozen(name, stack)


class CachedStack:
    """One of the pair that `ExpertCache.add` returns, which `moe` takes in place of its weights.

    It is not a tensor, since a write to one would leave old values in the pool.
    """

    def __init__(self, cache: _native.ExpertCache, view: Stack) -> None:
        self._cache = cache
        self._view = view  # of the host's memory, as the device sees it
        self.shape, self.device, self.nbytes = view.shape, view.device, view.nbytes
        self.format = weight_format("view", view)

    def cpu(self) -> Stack:
        """A copy of the weights in ordinary host memory."""
        return _map(self._view, lambda _, part: part.to("cpu", copy=True))

    def copy_(self, weights: Stack) -> "CachedStack":
        """Loads new values of the same format and shape. Captured graphs stay valid."""
        source = _compact("weights", weights)
        own = _operand("self", self._view)
        self._cache.update(own, _operand("weights", source))
        torch.autograd.graph.increment_version(own.data)  # A waiting backward pass then raises.
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a CachedStack cannot be pickled or copied; save the result of its cpu()")

    def __repr__(self) -> str:
        return (
            f"CachedStack(format={self.format!r}, shape={list(self.shape)}, device='{self.device}')"
        )


def unwrapped(
    gate_up: Weights | CachedStack, down: Weights | CachedStack
) -> tuple[Weights, Weights]:
    """C++ knows a cached layer by the address of its views."""
    if isinstance(gate_up, CachedStack) and isinstance(down, CachedStack):
        return gate_up._view, down._view
    if isinstance(gate_up, CachedStack) or isinstance(down, CachedStack):
        raise TypeError("only one of gate_up and down is a CachedStack; both must be, or neither")
    return gate_up, down


class CacheStats(NamedTuple):
    """A call counts each expert that it uses once. One that had to cross the link is a miss."""

    hits: int
    misses: int

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)


def _allocate_pool(nbytes: int, device: torch.device) -> Tensor:
    def too_large(free: int) -> MemoryError:
        return MemoryError(
            f"a pool of {memory.size_text(nbytes)} does not fit on {device}, which has "
            f"{memory.size_text(free)} free; the model's other weights need room there too"
        )

    if device.type == "cpu" and nbytes > (free := memory.free_host_bytes()):
        raise too_large(free)
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        raise too_large(torch.cuda.mem_get_info(device)[0]) from None


class ExpertCache:
    """A pool of `nbytes` on `device`, which serves the experts of all layers from the host.

    Looking up, evicting and copying happen on the device, so a call never waits for the host and
    replays in a CUDA graph. Its result has the bits of resident experts.
    """

    parse_size = staticmethod(memory.parse_size)
    size_text = staticmethod(memory.size_text)
    check_host_memory = staticmethod(memory.check_host_memory)

    def __init__(self, nbytes: int | str, device: torch.device | str | int = "cuda") -> None:
        self.nbytes = memory.parse_size(nbytes)
        if gemm_kernels(device) is None:
            raise ValueError(
                f"device is {device!r}, but ragtile cannot run there; see ragtile info"
            )
        pool = _allocate_pool(self.nbytes, torch.device(device))
        self.device = pool.device
        self._cache = _native.ExpertCache(pool)

    @staticmethod
    def size_for(gate_up: Stack, down: Stack, experts: int) -> int:
        """The bytes of a pool that holds this many such experts. The stacks may be on `meta`."""

        def sample(name: str, stack: Stack) -> Operand:
            weight_format(name, stack)
            compact = _compact(name, stack.to("meta"))
            one = _map(
                compact,
                lambda _, part: torch.empty_strided(
                    part[:1].shape, part.stride(), dtype=part.dtype, device="cpu"
                ),
            )
            return _operand(name, one)

        return _native.ExpertCache.size_for(
            sample("gate_up", gate_up), sample("down", down), experts
        )

    def add(self, gate_up: Stack, down: Stack) -> tuple[CachedStack, CachedStack]:
        """Copies one layer's stacks, `Quantized` or BF16, to pinned memory of the cache's own.

        Add layers in the order in which they run, since a large batch prefetches the next one.
        """
        first, second = _compact("gate_up", gate_up), _compact("down", down)
        memory.check_host_memory(first.nbytes + second.nbytes)
        records, *places = self._cache.add(_operand("gate_up", first), _operand("down", second))

        def cached(stack: Stack, offsets: list[int]) -> CachedStack:
            def view(place: int, part: Tensor) -> Tensor:
                typed = records.view(part.dtype)
                strides = typed.shape[1], *part.stride()[1:]
                return typed.as_strided(part.shape, strides, offsets[place] // part.element_size())

            return CachedStack(self._cache, _map(stack, view))

        return cached(first, places[0]), cached(second, places[1])

    def stats(self) -> CacheStats:
        """The counts of all calls so far. It waits for the device."""
        return CacheStats(*self._cache.stats()[:2])

    @property
    def slots(self) -> int:
        """How many experts the pool holds. Each takes the room of the largest that was added."""
        return self._cache.stats()[2]
