"""An expert layer whose stacks vLLM loads into host memory, and which then go to the cache."""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import BoundArguments
from itertools import chain, product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ragtile import ExpertCache, Quantized
from ragtile.integrations._engines import EXPERT_CACHE, take_over
from ragtile.integrations._layouts import Layout, read_stack
from ragtile.integrations._pool import LayerShape
from ragtile.integrations.vllm._method import RagtileMethod, adopt
from ragtile.integrations.vllm._plan import Plan
from ragtile.integrations.vllm._weights import row_scales, zero_padding

_STACKS = "w13", "w2"


@dataclass(frozen=True)
class _CachedPlan(Plan):
    def stacks(self, layer: Any) -> Any:
        return layer.ragtile_stacks


def _untouched_zeros(like: Tensor) -> Tensor:
    """They take no memory until they are written, and give it back as soon as they are dropped."""
    pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # Large pages are only quicker to fill.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8).view(like.dtype).view(like.shape)


class _StacksOnHost(TorchFunctionMode):
    """Biases stay on the default device. A whole layer may not fit there, even for a moment."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros):
            like = function(*args, **kwargs | {"device": "meta"})
            if like.dim() == 3 and like.numel():
                return _untouched_zeros(like)
        return function(*args, **kwargs)


def _parts(layer: Any, layout: Layout) -> dict[str, Tensor]:
    parts = filter(None, (layout.data, layout.scales, layout.matrix_scales, layout.zero_points))
    names = [f"{stack}_{part}" for part in parts for stack in _STACKS]
    return {name: getattr(layer, name) for name in names}


def _stacks(parts: dict[str, Tensor], layout: Layout) -> list[Tensor | Quantized]:
    view = SimpleNamespace(**parts)
    for stack in _STACKS if layout.matrix_scales else ():
        setattr(view, f"{stack}_ragtile_scales", row_scales(view, layout, stack))
    return [read_stack(view, layout, stack) for stack in _STACKS]


def _refuse_write(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        f"with {EXPERT_CACHE}, the experts are not in their parameters; "
        "load new ones by reload_weights, in the checkpoint's format"
    )


def _refuse_state(*_: Any) -> None:
    raise RuntimeError(
        f"with {EXPERT_CACHE}, a state dict would lack the experts; unset it to save"
    )


class CachedMethod(RagtileMethod):
    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        with _StacksOnHost():
            super().create_weights(layer, *args, **kwargs)
        for part in _parts(layer, self.plan.layout).values():
            part.data = part.data.cpu()

    def shape_of(self, layer: Any) -> LayerShape:
        parts = _parts(layer, self.plan.layout)
        headers = {name: torch.empty_like(part.data, device="meta") for name, part in parts.items()}
        gate_up, down = _stacks(headers, self.plan.layout)
        return LayerShape(gate_up, down, self.moe.experts_per_token)

    def _take_stacks(self, layer: Any) -> list[Tensor | Quantized]:
        """The parameters keep only their leading sizes, which vLLM's modular kernel reads."""
        zero_padding(layer, self.plan.layout, self.plan.filled)
        parts = _parts(layer, self.plan.layout)
        stacks = _stacks(parts, self.plan.layout)
        for part in parts.values():
            part.data = torch.empty(*part.shape[:-1], 0, dtype=part.dtype, device=self.moe.device)
            part.weight_loader = _refuse_write  # type: ignore[attr-defined]
        return stacks

    def move_to_cache(self, layer: Any, cache: ExpertCache) -> None:
        layer.ragtile_stacks = cache.add(*self._take_stacks(layer))
        layer.register_state_dict_pre_hook(_refuse_state)

    def missing_from(self, layer: Any, calls: Sequence[tuple[str, BoundArguments]]) -> str | None:
        """What these calls of its parameters' loaders leave out, if anything."""
        layout, experts = self.plan.layout, range(layer.local_num_experts)
        if absent := _parts(layer, layout).keys() - {name for name, _ in calls}:
            return min(absent)
        shards = {"w13": ("w1", "w3") if self.moe.is_act_and_mul else ("w1",), "w2": ("w2",)}
        missing = set(product(experts, chain(*shards.values())))
        for stack, own in shards.items():
            for call in (c.arguments for name, c in calls if name == f"{stack}_{layout.data}"):
                shard, expert = call.get("shard_id"), call.get("expert_id")
                is_whole = expert is None or call["loaded_weight"].dim() > 2
                given = (
                    experts
                    if is_whole
                    else [layer._map_global_expert_id_to_local_expert_id(expert)]
                )
                missing.difference_update(product(given, [shard] if shard in own else own))
        return "{1} of its expert {0}".format(*min(missing)) if missing else None

    def prepare_weights(self, layer: Any) -> None:
        if not hasattr(layer, "ragtile_stacks"):
            raise RuntimeError(
                f"{EXPERT_CACHE} is set, but this --load-format does not pass through vLLM's "
                "usual loader, where ragtile makes the cache"
            )
        if getattr(layer, f"w2_{self.plan.layout.data}").numel():  # a reload has filled it again
            for cached, stack in zip(layer.ragtile_stacks, self._take_stacks(layer), strict=True):
                cached.copy_(stack)


def adopt_with_cache(method: Any, plan: Plan) -> Any:
    take_over(method, CachedMethod)
    return adopt(method, _CachedPlan(**vars(plan)))
