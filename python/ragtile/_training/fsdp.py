"""FSDP2's all-gather hooks, for the parameters that a module has asked to gather in FP8.

FSDP2 looks for its hooks on a parameter's local tensor. A tensor subclass could carry them, but
every optimizer, checkpoint and exporter would then have to cope with that subclass. Instead, the
parameters stay ordinary, and the one property through which FSDP2 looks is wrapped.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragtile._training.gathered import GatheredWeight
from ragtile._training.packets import PacketCache, PacketLayout, as_matrices


class Fp8Gather:
    def __init__(self, state: Any, transposed: bool) -> None:
        """`state` is FSDP2's record of one parameter."""
        self._state, self._transposed = state, transposed
        self._cache: PacketCache | None = None

    @property
    def has_run(self) -> bool:
        return self._cache is not None

    def refresh(self) -> None:
        if self._cache is not None:
            self._cache.refresh()

    def to(self, *_: object, **__: object) -> "Fp8Gather":
        """FSDP2 moves an offloaded shard with this. Only its packets need to move."""
        return self

    # FSDP2 demands the parameter's own shape of a hook that takes more arguments.
    @torch.no_grad()
    def fsdp_pre_all_gather(self, mesh: object) -> tuple[tuple[Tensor], None]:
        state = self._state
        if self._cache is None or self._cache._source is not state.sharded_param:
            count = state.padded_sharded_param_size[0]
            dtype = state.param_dtype or state.orig_dtype
            self._cache = PacketCache(state.sharded_param, self._transposed, count, dtype)
        return (self._cache.packets().to(state.device),), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], _: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        if out is not None:  # It is a view of the memory that FSDP2 has just filled again.
            return None
        like = torch.empty(self._state._orig_size, dtype=dtype, device="meta")
        matrices = as_matrices(like, self._transposed)
        count, rows, columns = matrices.shape
        layout, packets = PacketLayout(rows, columns), gathered[0][:count]
        parts = layout.codes(packets), layout.scales(packets)
        return GatheredWeight(like, *parts, matrices.stride()), []


def _obstacle(state: Any) -> str | None:
    if hasattr(state, "_unsharded_param"):
        return "it had already been gathered; ask for FP8 before the first forward pass"
    if state.fsdp_placement.dim != 0:
        return (
            f"it is sharded along dimension {state.fsdp_placement.dim}, which splits its matrices"
        )
    if state.post_forward_mesh_info not in (None, state.mesh_info):
        return "reshard_after_forward is a number of ranks"
    return None


def gather_for(state: Any, transposed: bool) -> Fp8Gather | None:
    if (obstacle := _obstacle(state)) is None:
        return Fp8Gather(state, transposed)
    owner = state._module_info
    warnings.warn(
        f"FSDP2 gathers {type(owner.module).__name__}.{owner.param_name} unquantized, and ragtile "
        f"quantizes it on each call, because {obstacle}",
        stacklevel=1,
    )
    return None


@functools.cache
def offer_hooks(hooks_for: Callable[[torch.nn.Module, str, Any], Fp8Gather | None]) -> None:
    """From now on, FSDP2 asks `hooks_for(module, name, state)` about each of its parameters."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    local_tensor = vars(FSDPParam)["_sharded_local_tensor"].fget

    def hooks_or_local_tensor(state: Any) -> Any:
        owner = state._module_info
        return hooks_for(owner.module, owner.param_name, state) or local_tensor(state)

    FSDPParam._sharded_local_tensor = property(hooks_or_local_tensor)  # type: ignore[assignment]
