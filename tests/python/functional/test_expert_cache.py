"""A cached layer has the bits of a resident one, whatever the pool has seen before."""

import copy
import gc
import threading

import pytest
import ragtile
import torch
from layers import FP8_ACTIVATIONS, quantized, random_layer, ungated
from operands import assert_rows_equal
from ragtile._tensor.formats import GEMM_PAIRS

EXPERTS, TOP_K, H, I = 12, 3, 256, 128  # noqa: E741
# These reach the plans for one token, a few, many, and so many that the next layer is prefetched.
TOKENS = (1, 1, 3, 200, 1, 20, 0, 150, 2, 40, 1)
LAYOUTS = [
    *({"format": weights, "activation_format": rows} for rows, weights in GEMM_PAIRS),
    {"format": "per_channel"},
    {"format": "per_tensor"},
    {"format": "int4_g64", "symmetric": False},
    {"format": "nvfp4", "scale_layout": "swizzled", "nibble_order": "high_first"},
    {"format": "mxfp4", "nibble_order": "high_first", **FP8_ACTIVATIONS},
]


def resident_layer(
    device, format="nvfp4", activation_format=None, h=H, i=I, biases=False, **layout
):
    layer = random_layer(0, EXPERTS, TOP_K, h, i, device, biases=biases)
    layer = layer if format == "bfloat16" else quantized(layer, format, **layout)
    weights = {name: value for name, value in layer.items() if name.startswith(("gate_up", "down"))}
    return weights | {"activation_format": activation_format}


def in_cache(cache, layer):
    gate_up, down = cache.add(layer["gate_up"], layer["down"])
    return layer | {"gate_up": gate_up, "down": down}


def cached_model(layers, slots):
    first = layers[0]
    size = ragtile.ExpertCache.size_for(first["gate_up"], first["down"], slots)
    cache = ragtile.ExpertCache(size, first["down"].device)
    return cache, [in_cache(cache, layer) for layer in layers]


def batch(tokens, device, h=H):
    """Some ids repeat within a token, and some name no expert."""
    return {
        "hidden": torch.randn(tokens, h).to(device, torch.bfloat16),
        "topk_ids": torch.randint(-1, EXPERTS + 1, (tokens, TOP_K)).to(device),
        "topk_weights": torch.rand(tokens, TOP_K).to(device),
    }


def assert_same_results(layers, cached, tokens=TOKENS, **options):
    for count in tokens:
        for resident, own in zip(layers, cached, strict=True):
            call = batch(count, resident["down"].device, resident["down"].shape[1]) | options
            assert_rows_equal(ragtile.moe(**call, **own), ragtile.moe(**call, **resident))


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda each: "-".join(map(str, each.values())))
@pytest.mark.parametrize("biases", [False, True])
def test_every_format_has_the_bits_of_resident_experts(device, layout, biases):
    layers = [resident_layer(device, biases=biases, **layout) for _ in range(3)]
    cache, cached = cached_model(layers, 26)
    assert_same_results(layers, cached, TOKENS[:6])
    assert min(cache.stats()) > 0


@pytest.mark.parametrize("slots", [1, TOP_K, 7, EXPERTS, 2 * EXPERTS, 3 * EXPERTS, 1500])
def test_any_pool_serves_any_batch(device, slots):
    layers = [resident_layer(device, "fp8_128x128", biases=True) for _ in range(3)]
    cache, cached = cached_model(layers, slots)
    assert cache.slots == slots
    assert_same_results(layers, cached)


def test_slots_beyond_the_thousandth_are_reached(device):
    layers = [resident_layer(device, h=64, i=32) for _ in range(95)]
    cache, cached = cached_model(layers, 1100)
    assert_same_results(layers, cached, (40, 1, 3))
    assert cache.stats().hits > 0


def test_layers_may_differ_in_format_and_shape(device):
    layers = [
        resident_layer(device, "mxfp4", h=96, i=40),
        resident_layer(device, "int4_g32", h=161, i=33, biases=True),
        resident_layer(device, "fp8_128x128"),
    ]
    cache = ragtile.ExpertCache("3MiB", device)
    cached = []
    for layer in layers:  # Each larger expert makes the cache divide its pool again.
        cached.append(in_cache(cache, layer))
        assert_same_results(layers[: len(cached)], cached, (1, 200, 5))


def test_the_layers_options_hold(device):
    layers = [resident_layer(device, "fp8_128x128", biases=True) for _ in range(2)]
    _, cached = cached_model(layers, 2 * EXPERTS)
    other = resident_layer(device, "fp8_128x128", i=2 * I)
    expert_map = torch.randperm(EXPERTS + 4, dtype=torch.int32, device=device) - 4
    for options in (
        {"shared": (other["gate_up"][0], other["down"][0])},
        {"expert_map": expert_map},
        {"interleaved": True, "clamp": 2.0, "up_offset": 1.0, "max_sms": 6},
    ):
        assert_same_results(layers, cached, (1, 6, 200), **options)
    plain = ungated(random_layer(0, EXPERTS, TOP_K, H, I, device))
    layers = [{name: ragtile.quantize(plain[name], "mxfp4") for name in ("gate_up", "down")}]
    assert_same_results(layers, cached_model(layers, EXPERTS)[1], (1, 200), gated=False)


def test_the_input_gets_the_same_gradient(device):
    layer = resident_layer(device)
    _, (own,) = cached_model([layer], EXPERTS)
    call = batch(30, device)
    hidden, dy = call["hidden"].requires_grad_(), torch.randn_like(call["hidden"])
    got, wanted = (
        torch.autograd.grad(ragtile.moe(**call, **weights), hidden, dy)[0]
        for weights in (own, layer)
    )
    assert_rows_equal(got, wanted)


def test_a_compiled_call_uses_the_pool(device):
    layer = resident_layer(device)
    cache, (own,) = cached_model([layer], EXPERTS)
    compiled = torch.compile(lambda call: ragtile.moe(**call, **own), fullgraph=True)
    call = batch(2, device)
    for _ in range(2):
        assert_rows_equal(compiled(call), ragtile.moe(**call, **layer))
    assert cache.stats().hit_rate == 0.5


@pytest.mark.parametrize("layout", [{"format": "bfloat16"}, *LAYOUTS[-5:]], ids=str)
def test_weights_can_be_read_and_reloaded(device, layout):
    layout = (
        {"activation_format": "bfloat16"} | layout if layout["format"] == "bfloat16" else layout
    )
    old, new = resident_layer(device, **layout), resident_layer(device, **layout)
    _, (own,) = cached_model([old], EXPERTS)
    assert_same_results([old], [own], (40,))
    copies = {name: own[name].cpu() for name in ("gate_up", "down")}
    own["gate_up"].copy_(new["gate_up"])
    own["down"].copy_(new["down"].to("cpu"))
    assert_same_results([new], [own], (1, 40))
    assert_same_results([old], [old | {n: w.to(device) for n, w in copies.items()}], (40,))


def test_the_pair_needs_neither_its_source_nor_its_cache(device):
    layer = resident_layer(device, "mxfp8")
    source = copy.deepcopy(layer)
    cache, cached = cached_model([source], 5)
    source["down"].data.view(torch.uint8).zero_()
    del cache, source
    gc.collect()
    assert_same_results([layer], cached, (1, 40))


def test_stacks_of_different_layers_may_be_paired(device):
    layers = [resident_layer(device) for _ in range(2)]
    _, cached = cached_model(layers, 2 * EXPERTS)
    mixed = [[first | {"down": second["down"]}] for first, second in (layers, cached)]
    assert_same_results(*mixed, (1, 40))


def test_threads_take_turns(device):
    layers = [resident_layer(device) for _ in range(3)]
    _, cached = cached_model(layers, 4)
    calls = [batch(1, device) for _ in range(60)]
    wanted = [ragtile.moe(**call, **layers[n % 3]) for n, call in enumerate(calls)]
    got = {}

    def work(first):
        for n in range(first, len(calls), 3):
            got[n] = ragtile.moe(**calls[n], **cached[first])

    threads = [threading.Thread(target=work, args=(first,)) for first in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert_rows_equal(torch.cat([got[n] for n in range(len(calls))]), torch.cat(wanted))


def through(layers, call):
    return torch.cat([ragtile.moe(**call, **layer) for layer in layers])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 40, 200])
def test_a_graph_follows_new_routings_and_a_reload(tokens):
    layers = [resident_layer("cuda", "fp8_128x128", biases=True) for _ in range(3)]
    _, cached = cached_model(layers, 26)
    call, graph = batch(tokens, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = through(cached, call)
    for step in range(12):
        if step == 6:
            layers[1]["down"] = resident_layer("cuda", "fp8_128x128")["down"]
            cached[1]["down"].copy_(layers[1]["down"])
        for name, value in batch(tokens, "cuda").items():
            call[name].copy_(value)
        graph.replay()
        assert_rows_equal(result, through(layers, call))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("mode", ["eager", "two graphs", "one graph"])
def test_two_streams_do_not_evict_each_others_experts(mode, tokens):
    models = [[resident_layer("cuda", h=1024, i=512) for _ in range(2)] for _ in range(2)]
    _, cached = cached_model([*models[0], *models[1]], TOP_K if tokens == 1 else 2 * EXPERTS)
    calls = [batch(tokens, "cuda", 1024) for _ in models]
    streams, results = [torch.cuda.Stream() for _ in models], [None, None]

    def run(side):
        results[side] = torch.stack(
            [through(cached[2 * side :][:2], calls[side]) for _ in range(8)]
        )

    def on_both_streams(work):
        for side, stream in enumerate(streams):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work(side)
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)

    graphs = [torch.cuda.CUDAGraph() for _ in models]
    if mode == "eager":
        on_both_streams(run)
    elif mode == "one graph":
        with torch.cuda.graph(graphs[0]):
            on_both_streams(run)
        graphs[0].replay()
    else:
        for side, graph in enumerate(graphs):
            with torch.cuda.graph(graph):
                run(side)
        for _ in range(5):
            on_both_streams(lambda side: graphs[side].replay())
    for model, call, result in zip(models, calls, results, strict=True):
        assert_rows_equal(result, through(model, call).expand_as(result))


@pytest.mark.gpu
def test_the_experts_take_no_gpu_memory_and_a_graph_fixes_the_slots():
    small, large = resident_layer("cpu"), resident_layer("cpu", i=2 * I)
    cache = ragtile.ExpertCache("2MiB", "cuda")
    before = torch.cuda.memory_allocated()
    own = in_cache(cache, small)
    assert torch.cuda.memory_allocated() == before
    call = batch(1, "cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ragtile.moe(**call, **own)
    in_cache(cache, small)
    with pytest.raises(ValueError, match="add all layers first"):
        in_cache(cache, large)
