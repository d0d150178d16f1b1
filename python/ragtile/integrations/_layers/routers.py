"""Runs a model's routers on `route`, where samples show that it computes the same."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

import ragtile
from ragtile.integrations._wrapping import Method, wrap

_CHOICE_BIAS = "e_score_correction_bias"
_TOKENS = 96
_Settings = tuple[tuple[str, Any], ...]


@dataclass
class _Routing:
    """How to compute what a router with these `settings` returns: logits, weights and ids."""

    kind: type
    settings: _Settings
    options: dict[str, Any]
    has_fp32_logits: bool
    has_fp32_weights: bool
    is_reversed: bool
    flattens: bool

    def covers(self, router: nn.Module, hidden: Tensor) -> bool:
        is_unchanged = all(getattr(router, name) == value for name, value in self.settings)
        return is_unchanged and (self.flattens or hidden.dim() == 2)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _extend(self.kind)  # It may be unpickled in another process.


def _settings_of(router: nn.Module) -> _Settings:
    simple = (each for each in vars(router).items() if isinstance(each[1], int | float | str))
    return tuple((name, value) for name, value in simple if name != "training" and name[0] != "_")


def _extend(kind: Any) -> None:
    """Not the instance's `forward`, which accelerate and transformers' kernels each take over."""
    if not hasattr(kind.forward, "_may_use_route"):
        wrap(kind, "forward", _forward)
        kind.forward._may_use_route = True


def _forward(original: Method, router: Any, *args: Any, **kwargs: Any) -> Any:
    routing = getattr(router, "_routing", None)
    if routing is not None and len(args) == 1 and not kwargs and routing.covers(router, *args):
        return _routed(router, routing, *args)
    return original(router, *args, **kwargs)


def _routed(router: Any, routing: _Routing, hidden_states: Tensor) -> tuple[Tensor, ...]:
    hidden, weight = hidden_states.reshape(-1, hidden_states.shape[-1]), router.weight
    bias, choice_bias = getattr(router, "bias", None), getattr(router, _CHOICE_BIAS, None)
    weights, ids = ragtile.route(
        hidden, weight, bias=bias, choice_bias=choice_bias, **routing.options
    )
    # Hooks and auxiliary losses read these. A compiler drops them if nothing does.
    dtype = torch.float32 if routing.has_fp32_logits else weight.dtype
    logits = linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    results = logits, weights if routing.has_fp32_weights else weights.to(hidden.dtype), ids.long()
    return results[::-1] if routing.is_reversed else results


def _candidates(router: Any) -> Iterator[dict[str, Any]]:
    fixed = {"top_k": router.top_k, "scale": getattr(router, "routed_scaling_factor", 1.0)}
    if (groups := getattr(router, "num_group", None) or 1) > 1:
        fixed |= {"groups": groups, "top_groups": router.topk_group}
    for scoring, renormalize in itertools.product(("softmax", "sigmoid"), (True, False)):
        yield fixed | {"scoring": scoring, "renormalize": renormalize}


def _with_samples(router: nn.Module) -> tuple[Any, Tensor]:
    """A copy with random values, and tokens whose logits range from tiny to saturating."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    sample: Any = copy.deepcopy(router).to_empty(device="cpu").float().requires_grad_(False)
    for name, tensor in sample.state_dict().items():
        # Choices that are negative show how the other groups are masked.
        tensor.copy_(normal(tensor.shape) / 4 - 2 if name == _CHOICE_BIAS else normal(tensor.shape))
    width, sizes = sample.weight.shape[1], torch.logspace(-1, 1.5, _TOKENS, dtype=torch.float32)
    return sample, normal(_TOKENS, width) * sizes[:, None] / width**0.5


def _agrees(sample: Any, routing: _Routing, hidden: Tensor) -> bool:
    def by_expert(results: Any) -> Tensor:
        logits, weights, ids = results[:: -1 if routing.is_reversed else 1]
        return torch.cat([logits, torch.zeros_like(logits).scatter(-1, ids, weights)])

    ours = by_expert(_routed(sample, routing, hidden))
    modes = (by_expert(sample.train(mode)(hidden)) for mode in (False, True))
    return all(each.shape == ours.shape and ours.allclose(each, 1e-3, 1e-5) for each in modes)


def _flattens(sample: Any, hidden: Tensor) -> bool:
    try:
        return all(result.dim() == 2 for result in sample(hidden[None]))
    except (RuntimeError, IndexError):
        return False


def _probe(router: nn.Module) -> _Routing | None:
    """Its `forward` can be any code, so this compares it with each way to call `route`."""
    sample, hidden = _with_samples(router)
    logits, weights, ids = copy.deepcopy(sample).bfloat16()(hidden[:1].bfloat16())
    is_reversed = ids.is_floating_point()
    in_fp32 = (each.dtype == torch.float32 for each in (ids if is_reversed else logits, weights))
    form = *in_fp32, is_reversed, _flattens(sample, hidden)
    known = type(router), _settings_of(router)
    ways = (_Routing(*known, options, *form) for options in _candidates(router))
    return next((routing for routing in ways if _agrees(sample, routing, hidden)), None)


def _looks_like_router(module: nn.Module) -> bool:
    names = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    return hasattr(module, "top_k") and {"weight"} <= names <= {"weight", "bias", _CHOICE_BIAS}


def use_route(modules: Iterable[nn.Module]) -> None:
    """Changes only the routers among them. They keep their class, parameters and results' types."""
    found: dict[object, _Routing | None] = {}
    for router in filter(_looks_like_router, modules):
        shapes = [(name, tensor.shape) for name, tensor in router.state_dict().items()]
        if (kind := (type(router), _settings_of(router), *shapes)) not in found:
            try:
                with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.no_grad():
                    found[kind] = _probe(router)
            except Exception:  # Its code may want other arguments or a GPU, or be beyond `route`.
                found[kind] = None
        if routing := found[kind]:
            _extend(routing.kind)
            vars(router)["_routing"] = routing


def narrow_routers(model: Any) -> None:
    """`route` is fastest in BF16, and models keep in FP32 what their files have in BF16."""
    for router in model.modules() if model.dtype == torch.bfloat16 else ():
        weight = router.weight if hasattr(router, "_routing") else None
        if weight is None or weight.dtype != torch.float32 or weight.is_meta:
            continue
        if (narrow := weight.data.bfloat16()).float().equal(weight):
            weight.data, router._was_fp32 = narrow, True


def stop_using_route(model: Any) -> None:
    for router in model.modules():
        vars(router).pop("_routing", None)
        if vars(router).pop("_was_fp32", False):
            router.weight.data = router.weight.data.float()
