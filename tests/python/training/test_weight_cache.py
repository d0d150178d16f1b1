import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import ragtile
import torch
from manual import run_recipe
from operands import offsets
from ranks import weight_quantizations
from reference import raw
from torch.optim.optimizer import register_optimizer_step_post_hook


@pytest.fixture
def layer(device):
    return ragtile.nn.GroupedLinear(3, 200, 136, device=device)


@pytest.fixture
def inputs(device):
    return torch.randn(90, 200, device=device, requires_grad=True), offsets([50, 0, 40], device)


def results(layer, x, offs):
    y = layer(x, offs)
    return [raw(t.detach()) for t in (y, *torch.autograd.grad(y, (x, *layer.parameters()), y))]


def uncached(layer):
    twin = ragtile.nn.GroupedLinear(3, 200, 136).to(layer.weight)
    twin.load_state_dict(layer.state_dict())
    return twin


def step(layer, **options):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.AdamW(layer.parameters(), **options).step()


def test_the_module_is_like_a_linear(layer):
    assert {name: list(p.shape) for name, p in layer.state_dict().items()} == {
        "weight": [3, 136, 200],
        "bias": [3, 136],
    }
    assert layer.weight.abs().max().item() == pytest.approx(200**-0.5, rel=0.01)
    assert ragtile.nn.GroupedLinear(2, 3, 4, bias=False, device="meta").bias is None


each_change = pytest.mark.parametrize(
    "change",
    [
        step,
        lambda layer: step(layer, fused=True),
        lambda layer: layer.weight.detach()[1, 3, 5].add_(1),
        lambda layer: layer.load_state_dict({"weight": -layer.weight, "bias": layer.bias}),
        lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
    ],
    ids=["step", "fused step", "one element", "load", "new memory"],
)


@pytest.mark.parametrize("compiled", [False, True])
@each_change
def test_a_stale_cache_raises_until_it_is_refreshed(layer, inputs, change, compiled):
    if compiled:
        torch.compiler.reset()
        layer.compile(fullgraph=True, backend="aot_eager")
    for _ in range(2):
        layer.cache_weights()
        assert results(layer, *inputs) == results(uncached(layer), *inputs)
        change(layer)
        with pytest.raises(ValueError, match="has changed since its WeightCache was refreshed"):
            layer(*inputs)


def test_a_change_that_the_host_cannot_see_is_loud(device, layer, inputs):
    layer.cache_weights()
    layer.weight.data.mul_(1.01)
    if device.type == "cpu":
        with pytest.raises(ValueError, match="has changed"):
            layer(*inputs)
    else:
        assert layer(*inputs).isnan().all()


def test_a_cast_or_replaced_weight_needs_caching_again(layer, inputs):
    layer.cache_weights()
    with pytest.raises(ValueError, match="has changed"):
        layer.bfloat16()(*inputs)
    layer.cache_weights()
    assert results(layer, *inputs) == results(uncached(layer), *inputs)
    layer.weight = torch.nn.Parameter(-layer.weight)
    with pytest.raises(ValueError, match="weight has been replaced"):
        layer(*inputs)
    layer.cache_weights()
    assert results(layer, *inputs) == results(uncached(layer), *inputs)


@pytest.mark.parametrize(
    "derive",
    [torch.Tensor.bfloat16, lambda w: torch.cat([w, w], 1), torch.no_grad()(lambda w: w.mT)],
)
def test_a_tensor_that_would_not_follow_its_parameter_is_refused(layer, derive):
    with pytest.raises(ValueError, match="computed from a parameter"):
        ragtile.WeightCache(derive(layer.weight))


def test_a_cache_can_be_dropped_or_be_for_the_forward_pass_only(layer, inputs):
    layer.cache_weights()
    step(layer)
    layer.cache_weights(False)
    assert results(layer, *inputs) == results(uncached(layer), *inputs)
    (x, offs), cache = inputs, ragtile.WeightCache(layer.weight, backward=False)
    assert torch.equal(
        ragtile.grouped_linear(x.detach(), cache, offs, bias=layer.bias), layer(x, offs)
    )
    with pytest.raises(ValueError, match="backward=False"):
        ragtile.grouped_linear(x, cache, offs)
    with pytest.raises(TypeError, match="weight is on the meta device"):
        layer.to("meta").cache_weights()


def test_a_refresh_fails_a_pending_backward_pass(layer, inputs):
    layer.cache_weights()
    y = layer(*inputs)
    layer.cache_weights()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_copied_module_has_its_own_cache_and_the_same_state(layer, inputs):
    with torch.inference_mode():
        layer.cache_weights()
    twin = copy.deepcopy(layer)
    assert list(twin.state_dict()) == ["weight", "bias"]
    expected = results(layer, *inputs)
    step(layer)
    assert results(twin, *inputs) == expected


@pytest.mark.gpu
def test_a_graph_follows_a_refresh_and_shows_a_missing_one():
    weight = torch.randn(2, 136, 200, device="cuda")
    x, offs = torch.randn(90, 200, device="cuda"), offsets([50, 40], "cuda")
    cache = ragtile.WeightCache(weight)
    ragtile.grouped_linear(x, cache, offs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ragtile.grouped_linear(x, cache, offs)
    weight.normal_()
    graph.replay()
    assert y.isnan().all()
    cache.refresh()
    graph.replay()
    assert raw(y) == raw(ragtile.grouped_linear(x, weight, offs))


@pytest.mark.parametrize("scope", ["optimizer", "global"])
def test_a_post_hook_can_refresh_the_cache(layer, inputs, scope):
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1, fused=True)
    register = {
        "optimizer": optimizer.register_step_post_hook,
        "global": register_optimizer_step_post_hook,
    }[scope]
    with register(lambda *_: layer.cache_weights()):
        layer.cache_weights()
        for _ in range(2):
            layer(*inputs).sum().backward()
            optimizer.step()
            assert results(layer, *inputs) == results(uncached(layer), *inputs)


def test_a_step_while_another_thread_makes_a_cache(layer, inputs):
    made = []

    class Interrupted(ragtile.WeightCache):
        def _expire(self):  # The step calls this in the middle of its walk over all caches.
            with ThreadPoolExecutor(1) as pool:
                made.append(pool.submit(ragtile.WeightCache, torch.ones(1, 8, 8)).result())
            super()._expire()

    caches = [Interrupted(layer.weight), Interrupted(layer.weight)]
    layer(*inputs).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    assert len(made) == len(caches)


@each_change
def test_an_automatic_cache_follows_with_one_quantization(layer, inputs, change):
    layer.cache_weights(automatic=True)
    for _ in range(2):
        with weight_quantizations() as shapes:
            change(layer)
            found = [results(layer, *inputs) for _ in range(2)]
        assert found == [results(uncached(layer), *inputs)] * 2
        assert len(shapes) == 1


def test_an_automatic_cache_follows_a_cast_and_a_replacement_until_it_is_dropped(layer, inputs):
    layer.cache_weights(automatic=True)
    assert results(layer.bfloat16(), *inputs) == results(uncached(layer), *inputs)
    layer.weight = torch.nn.Parameter(-layer.weight)
    assert results(layer, *inputs) == results(uncached(layer), *inputs)
    with pytest.raises(ValueError, match="weight has been replaced"):
        torch.func.functional_call(layer, {"weight": 2 * layer.weight}, inputs)
    layer.cache_weights(False)
    with weight_quantizations() as shapes:
        layer(*inputs)
    assert len(shapes) == 1


def test_compiled_code_follows_an_automatic_cache_s_steps(layer, inputs):
    torch.compiler.reset()
    layer.cache_weights(automatic=True)
    layer.compile(fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert results(layer, *inputs) == results(uncached(layer), *inputs)
        step(layer, fused=True)
    layer.reset_parameters()
    with pytest.raises(ValueError, match="has changed"):
        layer(*inputs)


def test_an_optimizer_inside_another_and_a_closure_refresh_once(layer, inputs):
    inner = torch.optim.Adam(layer.parameters(), lr=0.1, fused=True)

    class Outer(torch.optim.Optimizer):
        def step(self):
            inner.step(lambda: layer(*inputs).sum().backward())

    layer.cache_weights(automatic=True)
    with weight_quantizations() as shapes:
        Outer(layer.parameters(), {}).step()
    assert len(shapes) == 1
    assert results(layer, *inputs) == results(uncached(layer), *inputs)


def test_the_manual_s_loops_quantize_once_for_each_step(device):
    x, offs = torch.randn(16, 256, device=device), offsets([2] * 8, device)
    names = {"torch": torch, "ragtile": ragtile, "device": device, "x": x, "offs": offs}
    with weight_quantizations() as shapes:
        data = [[(x, offs)] * 2] * 3
        names = run_recipe("training.md", "micro_batches", **names, data=data, loss_of=torch.sum)
        names = run_recipe("grouped-linear.md", "refresh", **names, weight=names["layer"].weight)
    assert len(shapes) == (1 + 3) + 2
    assert raw(names["y"].detach()) == raw(
        ragtile.grouped_linear(x, names["weight"].detach(), offs)
    )
