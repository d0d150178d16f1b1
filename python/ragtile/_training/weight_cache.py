"""`WeightCache`: quantized weights for reuse between optimizer steps."""

import functools
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import ragtile._native as _native
from ragtile._functional.weights import HasCopies, Kept, WeightOperands, check_weight, operands_of
from ragtile._ops.registry import can_skip_dispatcher, is_exporting, operator
from ragtile._ops.training import (
    BothWays,
    empty_both_ways,
    quantize_both_ways,
    quantize_both_ways_into,
)
from ragtile._tensor.checks import check_flag
from ragtile._tensor.distributed import is_dtensor, local_part
from ragtile._tensor.formats import FP8_128X128, ceil_div
from ragtile._training.writes import only_reading, write_count

# The key is the id of the scales' storage, which is what an operator in a compiled graph can tell.
_CACHES: "weakref.WeakValueDictionary[int, WeightCache]" = weakref.WeakValueDictionary()


class _Stamp(NamedTuple):
    """What the host knows of a weight's values."""

    storage: "weakref.ref[torch.UntypedStorage]"
    layout: tuple[object, ...]
    version: int | None
    writes: int | None


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _check_trackable(weight: Tensor) -> None:
    if weight.is_meta or not (type(weight) in (Tensor, torch.nn.Parameter) or is_dtensor(weight)):
        kind = "on the meta device" if weight.is_meta else f"a {type(weight).__name__}"
        raise TypeError(f"weight is {kind}; only a tensor that stays in memory can be cached")
    if weight.grad_fn is not None or (weight._base is not None and weight._base.requires_grad):
        raise ValueError(
            "weight is computed from a parameter, and would not follow its updates; "
            "cache the parameter itself, with transposed=True if it is [G, K, N]"
        )


class WeightCache(HasCopies):
    """A weight with its FP8 copies. Pass it in place of the weight, which still gets the gradient.

    The copies follow the weight: a call quantizes it again if it has changed.

    Args:
        weight: a stack of matrices. Of a DTensor, the cache holds this rank's part.
        transposed: the weight is stored as `[G, K, N]`.
        backward: also keep the copy that an input's gradient needs.
    """

    _rounding: torch.dtype | None = None  # the type that values have as they are quantized
    _is_refreshed_by_hand = False
    _awaits_step = False  # an optimizer has begun a step since the last refresh

    def __init__(self, weight: Tensor, *, transposed: bool = False, backward: bool = True) -> None:
        check_weight(weight)
        check_flag("transposed", transposed)
        check_flag("backward", backward)
        _check_trackable(weight)
        self.__setstate__((weight, transposed, backward))

    def __getstate__(self) -> tuple[Tensor, bool, bool]:
        return self._source, self._transposed, self._backward

    def __setstate__(self, state: tuple[Tensor, bool, bool]) -> None:
        self._source, self._transposed, self._backward = state
        self._allocate()
        self._quantize()

    @property
    def weight(self) -> Tensor:
        """As `[G, N, K]`."""
        local: Tensor = local_part(self._source)
        return local.mT if self._transposed else local

    def refresh(self) -> None:
        """Quantizes the weight now, into the same memory, so that captured graphs stay valid."""
        self._is_refreshed_by_hand, self._awaits_step = True, False
        self._quantize()
        self._fail_pending_backward()

    def _for(self, weight: Tensor) -> "WeightCache | None":
        return self if weight is self._source else None

    def _operands(self, input_gradient: bool) -> WeightOperands:
        if input_gradient and not self._backward:
            raise ValueError(
                "an input requires a gradient, but a weight's cache has backward=False"
            )
        if can_skip_dispatcher(()):
            self._update()
            copies = self._copies
        elif self._fits(self.weight) and not is_exporting():
            # The GEMMs read these copies of the scales, so a compiler keeps the update before them.
            scales, transposed_scales = _update_cache(self.weight.detach(), self._copies)
            copies = BothWays(
                self._copies.data, scales, self._copies.transposed_data, transposed_scales
            )
        else:  # A traced program cannot make room for a weight that has moved.
            return operands_of(self.weight, input_gradient)
        kept = Kept(*copies.transposed(FP8_128X128), True) if input_gradient else Kept()
        return WeightOperands(self.weight, copies.straight(FP8_128X128), kept)

    def _values(self) -> Tensor:
        with torch.no_grad():
            return self.weight.detach()

    def _fits(self, weight: Tensor) -> bool:
        return self._copies.data.shape == weight.shape and self._copies.data.device == weight.device

    def _new_copies(self) -> BothWays:
        return empty_both_ways(self._values(), FP8_128X128, FP8_128X128 if self._backward else None)

    @torch.inference_mode(False)  # The copies may later be saved for a backward pass.
    def _allocate(self) -> None:
        check_weight(self._values())
        self._copies = self._new_copies()
        count, *sides = self._copies.data.shape  # The strips follow whichever way memory lies.
        strips = count * ceil_div(max(sides), _native.STRIP_ROWS)
        self._fingerprints = self._copies.scales.new_zeros(strips, dtype=torch.int32)
        for tensor in self._copies:  # Compiled CUDA graphs would copy them on every replay.
            torch._dynamo.mark_static_address(tensor)
        _CACHES[id(self._copies.scales.untyped_storage())] = self
        _follow_optimizers()

    def _quantize(self) -> None:
        weight = self._values()
        check_weight(weight)  # A cast may have changed it since it was cached.
        if not self._fits(weight):
            self._allocate()
        with only_reading(weight):
            self._view = _native.WeightView(weight)
            if weight.numel():
                formats = FP8_128X128, FP8_128X128 if self._backward else None
                quantize_both_ways_into(self._copies, weight.to(self._rounding), None, *formats)
        self._stamp: _Stamp | None = self._current_stamp(weight)
        self._is_only_captured = _is_capturing(weight)
        self._compare_fingerprints(weight, only_records=True)

    def _current_stamp(self, weight: Tensor, *, counts_writes: bool = True) -> _Stamp:
        layout = weight.dtype, weight.shape, weight.stride(), weight.storage_offset()
        version = None if self._source.is_inference() else self._source._version
        writes = write_count(weight) if counts_writes or self._stamp is None else self._stamp.writes
        return _Stamp(weakref.ref(weight.untyped_storage()), layout, version, writes)

    def _compare_fingerprints(self, weight: Tensor, *, only_records: bool) -> None:
        """The device quantizes again what was written unseen, as in a graph's replay."""
        assert self._stamp is not None
        _native.refresh(
            self._copies.straight(FP8_128X128),
            self._copies.transposed(FP8_128X128) if self._backward else None,
            self._fingerprints,
            self._view,
            self._rounding or weight.dtype,
            reads_all=self._stamp.writes is None and weight.is_cpu,
            only_records=only_records,
        )

    def _update(self) -> None:
        weight = self._values()
        is_capturing = _is_capturing(weight)
        # Preparing a capture asks for pointers, which must not make every replay quantize.
        before, now = self._stamp, self._current_stamp(weight, counts_writes=not is_capturing)
        # Fingerprints of every element would take a GPU longer than quantizing does.
        must_run = (now.writes is None and not weight.is_cpu) or self._is_only_captured
        if now == before and (is_capturing or not must_run) and not weight.is_neg():
            self._compare_fingerprints(weight, only_records=False)
            return
        self._quantize()
        if before is not None and before.version != now.version:
            self._fail_pending_backward()

    def _follow_step(self) -> None:
        """A captured forward pass asks nothing of the host, so the step has to quantize.

        On a GPU, a fused optimizer writes without a trace that the host could see.
        """
        has_stepped, self._awaits_step = self._awaits_step and self._source.grad is not None, False
        if has_stepped or self._current_stamp(self._values()) != self._stamp:
            self._stamp = None
            self._fail_pending_backward()
            if not self._is_refreshed_by_hand:
                self._quantize()

    def _fail_pending_backward(self) -> None:
        torch.autograd.graph.increment_version(self._copies)


def _caches_of(optimizer: Optimizer) -> list[WeightCache]:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    caches = (reference() for reference in _CACHES.valuerefs())  # a copy, as threads may add some
    return [cache for cache in caches if cache is not None and id(cache._source) in held]


@_disable_dynamo
def _before_step(optimizer: Optimizer, *_: object) -> None:
    for cache in _caches_of(optimizer):
        cache._awaits_step = True


@_disable_dynamo
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for cache in _caches_of(optimizer):
        cache._follow_step()


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _empty_scales(copies: BothWays, **_: object) -> tuple[Tensor, Tensor]:
    return torch.empty_like(copies.scales), torch.empty_like(copies.transposed_scales)


@operator("update_cache", _empty_scales)
def _update_cache(weight: Tensor, copies: BothWays) -> tuple[Tensor, Tensor]:
    """To a compiler it changes nothing, since the copies are a function of the weight."""
    cache = _CACHES.get(id(copies.scales.untyped_storage()))
    if cache is not None and cache._values().is_set_to(weight):
        cache._update()
    else:  # The graph has computed this weight, and writes it to the parameter only as it ends.
        transposed = FP8_128X128 if copies.transposed_data.dim() == 3 else None
        fresh = quantize_both_ways(weight, None, FP8_128X128, transposed)
        for old, new in zip(copies, fresh, strict=True):
            old.data.copy_(new)
        if cache is not None:
            cache._stamp = None
    return copies.scales.clone(), copies.transposed_scales.clone()
