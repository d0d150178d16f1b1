"""`nn.Experts` on a pair from an expert cache. It must act as it does on resident weights."""

import pytest
import ragtile
import torch
from layers import TOKEN_TENSORS, quantized, random_layer
from reference import raw

FORMATS = pytest.mark.parametrize("format", ["bfloat16", "fp8_128x128", "nvfp4", "int4_g32"])


def modules(format, device):
    """A resident module, a cached one with the same values, and a call."""
    layer = random_layer(1, 6, 2, 160, 96, device, biases=True)
    if format != "bfloat16":
        layer = quantized(layer, format)
    call = [layer.pop(name) for name in TOKEN_TENSORS]
    stacks = layer.pop("gate_up"), layer.pop("down")
    cache = ragtile.ExpertCache(ragtile.ExpertCache.size_for(*stacks, 3), device)
    as_is = {"activation_format": format} if format == "bfloat16" else {}
    resident = ragtile.nn.Experts(*stacks, **layer, **as_is)
    return resident, ragtile.nn.Experts(*cache.add(*stacks), **layer), call


def raw_state(module):
    return {key: (value.shape, raw(value)) for key, value in module.state_dict().items()}


@FORMATS
@torch.no_grad()
def test_it_has_the_results_and_the_state_of_a_resident_module(device, format):
    resident, cached, call = modules(format, device)
    torch.compiler.reset()
    compiled = torch.compile(cached, fullgraph=True, backend="aot_eager")
    assert raw(cached(*call)) == raw(compiled(*call)) == raw(resident(*call))
    assert raw_state(cached) == raw_state(resident)
    assert repr(cached).endswith(f"weights={format})")


@FORMATS
@torch.no_grad()
def test_a_state_reaches_experts_that_are_in_the_pool(device, format):
    (_, cached, call), (other, _, _) = modules(format, device), modules(format, device)
    before = raw(cached(*call))
    torch.nn.Sequential(cached).load_state_dict(torch.nn.Sequential(other).state_dict())
    assert raw(cached(*call)) == raw(other(*call)) != before


def test_a_state_that_does_not_fit_is_reported():
    resident, cached, _ = modules("nvfp4", "cpu")
    state = resident.state_dict()
    partial = {"down_scales": state["down_scales"], "down_other": torch.ones(1)}
    result = cached.load_state_dict(partial, strict=False)
    assert set(result.missing_keys) == state.keys() - {"down_scales"}
    assert result.unexpected_keys == ["down_other"]
    with pytest.raises(RuntimeError, match="size mismatch for down_data"):
        cached.load_state_dict(state | {"down_data": state["down_data"][:1]})
    assert raw_state(cached) == raw_state(resident)


@torch.no_grad()
def test_it_cannot_leave_its_cache(device):
    resident, cached, call = modules("nvfp4", device)
    with pytest.raises(RuntimeError, match=r"in an expert cache on .* cannot move to meta"):
        cached.to("meta")
    with pytest.raises(TypeError, match=r"new values by down\.copy_"):
        cached.down = resident.down
    assert raw(cached.to(device).float()(*call)) == raw(resident.float()(*call))


def test_a_backward_pass_refuses_weights_that_were_loaded_since(device):
    *both, (hidden, *routing) = modules("nvfp4", device)
    for module in both:
        result = module(hidden.clone().requires_grad_(), *routing)
        module.load_state_dict(module.state_dict())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
