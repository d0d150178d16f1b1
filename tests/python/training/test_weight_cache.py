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


CHANGES = {
    "step": step,
    "fused step": lambda layer: step(layer, fused=True),
    "one element": lambda layer: layer.weight.detach()[1, 3, 5].add_(1),
    "load": lambda layer: layer.load_state_dict({"weight": -layer.weight, "bias": layer.bias}),
    "new memory": lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
    "data": lambda layer: layer.weight.data.mul_(1.1),
    "data, one element": lambda layer: layer.weight.data[2, 77, 131].add_(1),
    "data, mask": lambda layer: layer.weight.data[:, 1::2].zero_(),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight.data[0, 5:7]], 3),
    "storage": lambda layer: layer.weight.untyped_storage()[400:404].fill_(63),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_cache_follows_each_write_with_one_quantization(layer, inputs, change, compiled):
    layer.cache_weights()
    if compiled:
        torch.compiler.reset()
        layer.compile(fullgraph=True, backend="aot_eager")
    results(layer, *inputs)
    for _ in range(2):
        with weight_quantizations() as shapes:
            change(layer)
            found = [results(layer, *inputs) for _ in range(2)]
        assert found == [results(uncached(layer), *inputs)] * 2
        # After a foreach kernel, a GPU finds the change and quantizes by itself.
        assert len(shapes) == (0 if change is CHANGES["foreach"] and layer.weight.is_cuda else 1)


def test_inductor_quantizes_only_after_a_write(layer, inputs):
    torch.compiler.reset()
    layer.cache_weights()
    layer.compile(fullgraph=True)
    for _ in range(2):
        results(layer, *inputs)
    with weight_quantizations() as shapes:
        results(layer, *inputs)
        layer.weight.data[2, 77, 131].add_(1)
        found = results(layer, *inputs)
    assert len(shapes) == 1
    assert found[:3] == results(uncached(layer), *inputs)[:3]


def test_a_write_inside_compiled_code_is_followed(layer, inputs):
    @torch.compile(fullgraph=True, backend="aot_eager")
    @torch.no_grad()
    def write_and_multiply():
        layer.weight[2, 77, 131] += 1
        return layer(*inputs)

    layer.cache_weights()
    for _ in range(2):
        assert raw(write_and_multiply()) == results(uncached(layer), *inputs)[0]
    assert results(layer, *inputs) == results(uncached(layer), *inputs)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(3, 136, 200), (3, 5, 2100), (3, 4200, 24)])
def test_a_kept_pointer_s_write_to_any_row_or_column_is_followed(device, shape, dtype, transposed):
    weight = torch.randn(shape, device=device, dtype=dtype)
    alias = torch.from_dlpack(weight)  # Writes to it reach neither the version nor the storage.
    cache = ragtile.WeightCache(weight, transposed=transposed)
    x = torch.randn(9, cache.weight.shape[2], device=device, requires_grad=True)

    def both_products(weights):
        y = ragtile.grouped_linear(x, weights, offsets([3, 3, 3], device))
        return raw(y.detach()), raw(torch.autograd.grad(y, x, y)[0])

    for place in torch.randint(10**6, (6,)).tolist():
        matrix = alias[place % 3]
        row, column = matrix[place % shape[1]], matrix[:, place % shape[2]]
        for part in (row, column, matrix[-1], matrix[1::2, ::3]):
            part.add_(1)
            assert both_products(cache) == both_products(cache.weight)


@pytest.mark.parametrize("shared", ["numpy", "mapped"])
def test_memory_that_others_share_is_compared_whole(tmp_path, shared):
    weight, x, offs = torch.randn(2, 136, 200), torch.randn(9, 200), offsets([4, 5], "cpu")
    if shared == "mapped":
        weight, alias = (
            torch.from_file(str(tmp_path / "w"), True, weight.numel()).view_as(weight) for _ in "ab"
        )
    cache = ragtile.WeightCache(weight)
    alias = weight.numpy() if shared == "numpy" else alias
    for row in range(3):
        ragtile.grouped_linear(x, cache, offs)
        alias[1, row, 150] += 1
        with weight_quantizations() as shapes:
            found = ragtile.grouped_linear(x, cache, offs)
        assert (raw(found), shapes) == (raw(ragtile.grouped_linear(x, weight, offs)), [])


def test_weights_in_one_flat_buffer_each_follow_it(device):
    flat = torch.randn(2, 2, 136, 200, device=device)
    x, offs = torch.randn(9, 200, device=device), offsets([4, 5], device)
    caches = [ragtile.WeightCache(part.data) for part in flat]
    flat[:, 1, 3, 150] += 1
    with weight_quantizations() as shapes:
        found = [raw(ragtile.grouped_linear(x, cache, offs)) for cache in caches * 2]
    assert found == [raw(ragtile.grouped_linear(x, part, offs)) for part in flat] * 2
    assert len(shapes) == len(caches)


def test_a_read_of_the_address_or_an_accumulator_fails_no_backward_pass(layer, inputs):
    layer.cache_weights()
    accumulator = torch.zeros_like(layer.weight)
    with weight_quantizations() as shapes:
        first, _ = (layer(*inputs, accumulate_into=accumulator) for _ in range(2))
    assert shapes == []
    layer.weight.data_ptr()
    (first + layer(*inputs)).sum().backward()
    assert accumulator.any()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cache_follows_a_cast_and_a_replacement_until_it_is_dropped(layer, inputs, compiled):
    layer.cache_weights()
    if compiled:
        torch.compiler.reset()
        layer.compile(fullgraph=True, backend="aot_eager")
    results(layer, *inputs)
    assert results(layer.bfloat16(), *inputs) == results(uncached(layer), *inputs)
    layer.weight = torch.nn.Parameter(-layer.weight)
    assert results(layer, *inputs) == results(uncached(layer), *inputs)
    doubled = {"weight": 2 * layer.weight}
    found, expected = (
        torch.func.functional_call(m, doubled, inputs) for m in (layer, uncached(layer))
    )
    assert torch.equal(found, expected)
    layer.cache_weights(False)
    with weight_quantizations() as shapes:
        layer(*inputs)
    assert len(shapes) == 1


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
        ragtile.WeightCache(layer.to("meta").weight)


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
def test_a_graph_follows_writes_outside_it_and_inside_it():
    weight = torch.nn.Parameter(torch.randn(2, 136, 200, device="cuda"))
    x, offs = torch.randn(90, 200, device="cuda"), offsets([50, 40], "cuda")
    cache = ragtile.WeightCache(weight)
    forward, write = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    def step_one_element():
        weight.grad = torch.zeros_like(weight)
        weight.grad[1, 3, 150] = 5
        torch.optim.SGD([weight], lr=1, fused=True).step()

    with torch.no_grad():
        weight.data_ptr()
        with weight_quantizations() as shapes, torch.cuda.graph(forward):
            y = ragtile.grouped_linear(x, cache, offs)
        assert shapes == []
        with torch.cuda.graph(write):
            weight.data[0, 7].add_(1)
        for change in (weight.normal_, weight.data[:, 1::2].zero_, step_one_element, write.replay):
            change()
            forward.replay()
            assert raw(y) == raw(ragtile.grouped_linear(x, weight, offs))
        weight.data[1, 3, 150] += 1
        cache.refresh()
        forward.replay()
        assert raw(y) == raw(ragtile.grouped_linear(x, weight, offs))
        ragtile.grouped_linear(x, cache, offs)
        write.replay()
        assert raw(ragtile.grouped_linear(x, cache, offs)) == raw(
            ragtile.grouped_linear(x, weight, offs)
        )


@pytest.mark.gpu
def test_compiled_cuda_graphs_follow_a_write_and_do_not_quantize_on_replay():
    layer = ragtile.nn.GroupedLinear(3, 200, 136, device="cuda").requires_grad_(False)
    inputs = torch.randn(90, 200, device="cuda"), offsets([50, 0, 40], "cuda")
    layer.cache_weights()
    torch.compiler.reset()
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    compiled(*inputs)
    with weight_quantizations() as shapes:
        for _ in range(3):
            compiled(*inputs)
    assert shapes == []
    layer.weight.data[:, 1::2].zero_()
    assert torch.equal(compiled(*inputs), uncached(layer)(*inputs))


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
        def _follow_step(self):  # The step calls this in the middle of its walk over all caches.
            with ThreadPoolExecutor(1) as pool:
                made.append(pool.submit(ragtile.WeightCache, torch.ones(1, 8, 8)).result())
            super()._follow_step()

    caches = [Interrupted(layer.weight), Interrupted(layer.weight)]
    layer(*inputs).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    assert len(made) == len(caches)


def test_refreshing_by_hand_after_each_step_quantizes_once(layer):
    layer.cache_weights()
    layer.cache_weights()
    with weight_quantizations() as shapes:
        step(layer)
        layer.cache_weights()
    assert len(shapes) == 1


@pytest.mark.parametrize("cached", [False, True])
def test_a_transposed_weight_gets_an_unrounded_gradient(device, inputs, cached):
    stored = torch.nn.Parameter(torch.randn(3, 200, 136, device=device).bfloat16())
    stored.grad_dtype = torch.float32
    weight = ragtile.WeightCache(stored, transposed=True) if cached else stored.mT
    (x, offs), exact = inputs, torch.zeros(3, 136, 200, device=device)
    ragtile.grouped_linear(x, weight, offs).square().sum().backward()
    ragtile.grouped_linear(x, stored.mT, offs, accumulate_into=exact).square().sum().backward()
    assert torch.equal(stored.grad, exact.mT)
    assert not torch.equal(exact, exact.bfloat16().float())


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
        names = run_recipe("python.md", "refresh", **names, weight=names["layer"].weight)
    assert len(shapes) == (1 + 3) + 2
    assert raw(names["y"].detach()) == raw(
        ragtile.grouped_linear(x, names["weight"].detach(), offs)
    )
