"""`moe` chooses its kernels by the sizes, and a token's bits must not depend on that choice."""

import pytest
import ragtile
import torch
from layers import (
    FP8_ACTIVATIONS,
    FP8_ROW_LAYOUTS,
    WEIGHT_LAYOUTS,
    exact_moe,
    only_tokens,
    quantized,
    quantized_weight,
    random_layer,
)
from operands import assert_rows_close, assert_rows_equal
from reference import raw

GPT_OSS = {"activation": "quick_gelu", "clamp": 2, "up_offset": 1, "interleaved": True}
FORMATS = ["fp8_128x128", "mxfp8", "mxfp4", "nvfp4"]
# With 12 experts and 2 choices, these take the streaming plan's two sizes, and the batched plan.
BATCHES = [3, 40, 100]


def assert_same_bits_at(token_counts, layer, **options):
    whole = ragtile.moe(**layer, **options)
    for count in token_counts:
        batch = only_tokens(layer, slice(-count, None))
        assert raw(ragtile.moe(**batch, **options)) == raw(whole[-count:]), count
    return whole


def kernel_names(layer):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ragtile.moe(**layer)
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]


@pytest.mark.parametrize(
    ("layout", "activations"),
    [
        *((layout, {}) for layout in WEIGHT_LAYOUTS),
        *((layout, FP8_ACTIVATIONS) for layout in FP8_ROW_LAYOUTS),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("h", "i", "dtype", "gating"),
    [
        (640, 128, torch.bfloat16, {}),
        (288, 96, torch.bfloat16, GPT_OSS),
        (384, 256, torch.bfloat16, GPT_OSS),
        (259, 77, torch.bfloat16, {"activation": "gelu"}),
        (128, 1408, torch.float16, {"activation": "gelu_tanh"}),
    ],
    ids=["even", "gpt-oss", "even-gpt-oss", "odd", "wide"],
)
def test_a_token_has_the_same_bits_in_every_batch(device, layout, activations, h, i, dtype, gating):
    """Streaming ends after 24 tokens, and the wide layer scatters after 96 or 192."""
    layer = quantized(random_layer(400, 6, 2, h, i, device, dtype, biases=True), **layout)
    counts = [*range(1, 28), 96, 97, 192, 193] if device.type == "cuda" else [1, 25]
    whole = assert_same_bits_at(counts, layer, **gating, **activations)
    tolerance = 0.11 if activations or layout["format"] == "fp8_128x128" else 0.012
    assert_rows_close(whole, exact_moe(**layer, **gating), tolerance)


@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp4"])
@pytest.mark.parametrize("experts", [1000, 1024, 1025])
def test_the_limits_of_the_streaming_plan_change_no_bit(device, format, experts):
    layer = quantized(random_layer(140, experts, 8, 64, 32, device), format)
    layer["topk_ids"][-1, :2] = torch.tensor([0, experts - 1])
    assert_same_bits_at([1, 4, 5, 127, 128, 129], layer)


@pytest.mark.parametrize("format", FORMATS)
def test_an_expert_that_every_token_chooses_changes_no_bit(device, format):
    layer = quantized(random_layer(300, 40, 3, 256, 128, device), format)
    layer["topk_ids"][:, 0] = layer["topk_ids"][::2, 2] = 7
    assert_same_bits_at([4, 8, 9, 17, 53, 54, 106, 107], layer)


@pytest.mark.parametrize("format", ["fp8_1x128", "per_channel", "mxfp4"])
def test_fp8_activations_keep_their_bits_with_uneven_experts_and_few_sms(device, format):
    layer = quantized(random_layer(300, 40, 3, 256, 128, device), format)
    layer["topk_ids"][:, 0] = layer["topk_ids"][::2, 2] = 7
    layer["topk_ids"][::5, 1] = -1
    whole = assert_same_bits_at([4, 8, 9, 17, 53, 54, 106, 107], layer, **FP8_ACTIVATIONS)
    assert raw(ragtile.moe(**layer, **FP8_ACTIVATIONS, max_sms=3)) == raw(whole)


@pytest.mark.parametrize(
    ("formats", "activations"),
    [
        (("fp8_128x128", "nvfp4"), {}),
        (("mxfp4", "fp8_128x128"), {}),
        (("mxfp4", "per_channel"), {}),
        (("per_tensor", "fp8_1x128"), {}),
        (("mxfp4", "fp8_128x128"), FP8_ACTIVATIONS),
        (("per_channel", "mxfp4"), FP8_ACTIVATIONS),
    ],
    ids=str,
)
def test_the_two_weights_may_differ_in_format(device, formats, activations):
    layer = random_layer(100, 6, 2, 256, 128, device)
    for name, format in zip(("gate_up", "down"), formats, strict=True):
        layer[name] = quantized_weight(layer[name], format)
    whole = assert_same_bits_at([1, 5, 24], layer, **activations)
    assert_rows_close(whole, exact_moe(**layer), 0.1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", BATCHES)
def test_bad_ids_add_nothing_and_few_sms_change_nothing(device, format, tokens):
    layer = quantized(random_layer(tokens, 12, 2, 256, 128, device, biases=True), format)
    layer["topk_weights"][::2, 0] = layer["topk_weights"][1] = 0
    expected = ragtile.moe(**layer)
    unused = layer["topk_weights"] == 0
    layer["topk_weights"][unused] = torch.nan
    for max_sms, bad in ((1, -1), (2, 12), (3, 2**32)):
        layer["topk_ids"][unused] = bad
        assert_rows_equal(ragtile.moe(**layer, max_sms=max_sms), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_a_lone_token_may_repeat_an_expert_or_have_none(device, format):
    layer = quantized(random_layer(40, 12, 3, 256, 128, device, biases=True), format)
    layer["topk_ids"][:4] = torch.tensor([[5, 5, 5], [-1, 2, 2], [7, 12, -1], [-1, 12, -1]])
    expected = ragtile.moe(**layer)
    for token in range(4):
        own = {name: layer[name][token, None] for name in ("hidden", "topk_ids", "topk_weights")}
        assert_rows_equal(ragtile.moe(**layer | own), expected[token, None])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "tokens", "streaming", "total"),
    [("fp8_128x128", 3, 2, 3), ("nvfp4", 48, 2, 3), ("fp8_128x128", 49, 0, 5), ("mxfp4", 49, 0, 4)],
)
def test_the_plans_launch_the_kernels_that_the_manual_lists(format, tokens, streaming, total):
    names = kernel_names(quantized(random_layer(tokens, 12, 2, 256, 128, "cuda"), format))
    if streaming and format == "fp8_128x128" and ragtile.gemm_kernels() == "portable":
        total += streaming  # a quantizer before each
    assert (sum("streaming_gemm" in name for name in names), len(names)) == (streaming, total)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp4"])
@pytest.mark.parametrize("tokens", BATCHES)
def test_a_graph_of_chained_layers_replays_with_other_routing(format, tokens):
    """The calls share their workspace, and each kernel starts before the previous one has ended."""
    layer = quantized(random_layer(tokens, 12, 2, 256, 128, "cuda"), format)
    routings = torch.zeros(6, tokens, 2, dtype=torch.int32, device="cuda")

    def chain(pause):
        results = [layer["hidden"]]
        for index, ids in enumerate(routings):
            hidden = results[-1] if index % 2 else results[0]
            results.append(ragtile.moe(**layer | {"hidden": hidden, "topk_ids": ids}))
            pause()
        return torch.stack(results)

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for least, most in [(-6, 18), (5, 6), (-1, 0), (0, 12)] * 3:
        routings.random_(least, most)
        graph.replay()
        assert raw(result) == raw(chain(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_two_streams_of_calls_beside_one_that_hogs_the_sms(format):
    """The layers fill each SM with blocks, which is when a slow read can meet the next load."""
    layer = quantized(random_layer(200, 16, 4, 4096, 512, "cuda"), format)
    expected = ragtile.moe(**layer)
    hog = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    streams = [torch.cuda.Stream() for _ in range(3)]
    batches = [only_tokens(layer, slice(count)) for count in (1, 4, 16, 32)]
    torch.cuda.synchronize()
    results = []
    for repeat in range(100):
        if repeat < 50:
            with torch.cuda.stream(streams[0]):
                hog @ hog
        for stream in streams[1:]:
            with torch.cuda.stream(stream):
                results += [ragtile.moe(**batch) for batch in batches]
    torch.cuda.synchronize()
    assert_rows_equal(torch.cat(results), torch.cat([expected[: len(r)] for r in results]))
