"""What serving engines ask of the expert layer."""

import pytest
import ragtile
import torch
from layers import (
    FP8_ACTIVATIONS,
    exact_moe,
    only_tokens,
    quantized,
    quantized_weight,
    random_layer,
    ungated,
    with_gradients,
)
from operands import assert_rows_close, assert_rows_equal
from ragtile._tensor import formats
from reference import raw

RELU2 = {"activation": "relu2", "gated": False}
GPT_OSS = {"activation": "quick_gelu", "clamp": 2, "up_offset": 1, "interleaved": True}
FP8_ROWS = [("fp8_128x128", {}), ("per_channel", {}), ("fp8_1x128", {}), ("mxfp4", FP8_ACTIVATIONS)]
ALL_ROWS = [*FP8_ROWS, ("mxfp4", {}), ("nvfp4", {})]
# With 6 experts and 2 choices, a GPU streams, gathers, and for a wide layer scatters.
BATCHES = [2, 20, 60, 300]


def in_batches(layer):
    return (only_tokens(layer, slice(count)) for count in BATCHES)


def column_major(q):
    return ragtile.Quantized(q.data.contiguous(), q.scales.mT.contiguous().mT, q.format)


@pytest.mark.parametrize("format", ["fp8_128x128", "nvfp4"])
def test_out_gets_the_result_and_may_be_hidden(device, format):
    for layer in in_batches(quantized(random_layer(300, 6, 2, 256, 128, device), format)):
        expected = ragtile.moe(**layer)
        padded = torch.zeros(len(expected), 300, device=device)
        assert ragtile.moe(**layer, out=padded[:, :256]).data_ptr() == padded.data_ptr()
        assert raw(padded[:, :256].bfloat16()) == raw(expected)
        assert not padded[:, 256:].any()
        hidden = layer["hidden"].clone()
        version = hidden._version
        assert ragtile.moe(**layer | {"hidden": hidden}, out=hidden) is hidden
        assert raw(hidden) == raw(expected)
        assert hidden._version > version


@pytest.mark.parametrize("plain_weights", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_expert_map_gives_the_bits_of_mapped_ids(device, plain_weights, dtype):
    whole = random_layer(300, 6, 2, 256, 128, device)
    whole["topk_ids"] = torch.randint(-2, 12, (300, 2), dtype=dtype, device=device)
    entries = [-1, 5, 4, -1, 0, 1, 6, 2, 3, 3]
    expert_map = torch.tensor(entries, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
    mapped = torch.tensor([*entries, -1, -1, -1, -1], device=device)
    for layer in in_batches(whole if plain_weights else quantized(whole)):
        expected = ragtile.moe(**layer | {"topk_ids": mapped[layer["topk_ids"]]})
        layer["hidden"].requires_grad_(plain_weights)
        assert raw(ragtile.moe(**layer, expert_map=expert_map).detach()) == raw(expected)
        assert not ragtile.moe(**layer, expert_map=expert_map[:0]).any()


@pytest.mark.parametrize(("format", "activations"), FP8_ROWS, ids=str)
@pytest.mark.parametrize(("h", "i"), [(384, 128), (259, 77), (256, 640)])
def test_quantized_tokens_give_the_bits_of_plain_ones(device, format, activations, h, i):
    for layer in in_batches(quantized(random_layer(300, 6, 2, h, i, device, biases=True), format)):
        expected = ragtile.moe(**layer, **activations)
        tokens = ragtile.quantize(layer["hidden"], "fp8_1x128")
        for hidden in (tokens, column_major(tokens)):
            assert raw(ragtile.moe(**layer | {"hidden": hidden}, **activations)) == raw(expected)


@pytest.mark.parametrize("scheme", ["per_channel", "per_tensor"])
def test_tokens_may_share_scales_and_have_leading_dimensions(device, scheme):
    for layer in in_batches(quantized(random_layer(300, 6, 2, 384, 640, device))):
        tokens = quantized_weight(layer["hidden"].unflatten(0, (2, -1)), scheme)
        routing = {name: layer[name].unflatten(0, (2, -1)) for name in ("topk_ids", "topk_weights")}
        out = torch.empty(tokens.shape, device=device)
        ragtile.moe(**layer | routing | {"hidden": tokens}, out=out)
        exact = exact_moe(
            **layer | {"hidden": ragtile.dequantize(tokens, torch.float32).flatten(0, 1)}
        )
        assert_rows_close(out.flatten(0, 1), exact, 0.05)


@pytest.mark.parametrize(("format", "activations"), ALL_ROWS, ids=str)
@pytest.mark.parametrize(
    ("h", "i", "gating"),
    [(256, 128, RELU2), (259, 77, {"gated": False}), (256, 128, {"activation": "relu2"})],
    ids=["ungated", "ungated-odd", "gated"],
)
def test_relu2_and_ungated_experts_in_every_batch(device, format, activations, h, i, gating):
    layer = random_layer(300, 6, 2, h, i, device, biases=True)
    layer = quantized(layer if gating.get("gated", True) else ungated(layer), format)
    whole = ragtile.moe(**layer, **gating, **activations)
    has_fp8_rows = (format, activations) in FP8_ROWS
    assert_rows_close(whole, exact_moe(**layer, **gating), 0.11 if has_fp8_rows else 0.012)
    for batch in in_batches(layer):
        result = ragtile.moe(**batch, **gating, **activations)
        assert raw(result) == raw(whole[: len(result)])


@pytest.mark.parametrize("gating", [RELU2, {"activation": "relu2"}], ids=str)
def test_relu2_and_ungated_experts_have_gradients(device, gating):
    layer = random_layer(200, 4, 2, 256, 136, device, biases=True)
    layer = layer if gating.get("gated", True) else ungated(layer)
    dy = torch.randn_like(layer["hidden"])
    actual, exact = (with_gradients(f, layer, dy, **gating) for f in (ragtile.moe, exact_moe))
    assert raw(actual["result"]) == raw(ragtile.moe(**layer, **gating))
    for name, expected in exact.items():
        assert (actual[name] - expected).norm() < 0.1 * expected.norm(), name


def masked_layer(counts, capacity, h, i, device, dtype=torch.bfloat16):
    """Arguments for `moe` whose tokens are the masked rows. Those past a count are NaN."""
    layer = random_layer(len(counts) * capacity, len(counts), 1, h, i, device, dtype, biases=True)
    counts = torch.tensor(counts, dtype=torch.int32, device=device)
    live = torch.arange(capacity, device=device) < counts[:, None]
    ids = torch.where(live, torch.arange(len(counts), device=device)[:, None], -1).view(-1, 1)
    layer["hidden"][~live.flatten()] = torch.nan
    return layer | {"topk_ids": ids, "topk_weights": torch.ones(ids.shape, device=device)}, counts


def masked_arguments(layer, counts):
    weights = {name: value for name, value in layer.items() if "gate_up" in name or "down" in name}
    return {"rows": layer["hidden"].unflatten(0, (len(counts), -1)), "counts": counts, **weights}


@pytest.mark.parametrize(("format", "activations"), ALL_ROWS, ids=str)
@pytest.mark.parametrize(
    ("h", "i", "dtype", "gating"),
    [
        (256, 128, torch.bfloat16, {}),
        (259, 77, torch.float16, GPT_OSS),
        (256, 96, torch.bfloat16, RELU2),
    ],
    ids=["even", "odd", "ungated"],
)
def test_the_masked_layer_has_the_bits_of_moe(device, format, activations, h, i, dtype, gating):
    layer, counts = masked_layer([150, 0, 1, 129, 17], 150, h, i, device, dtype)
    layer = quantized(layer if gating.get("gated", True) else ungated(layer), format)
    out = torch.empty(layer["hidden"].shape, dtype=torch.bfloat16, device=device)
    expected = ragtile.moe(**layer, **gating, **activations, out=out).view(5, 150, h)
    arguments = masked_arguments(layer, counts) | gating | activations
    assert_rows_equal(ragtile.masked_moe(**arguments, out=torch.ones_like(expected)), expected)
    assert ragtile.masked_moe(**arguments).dtype == dtype
    if (format, activations) in FP8_ROWS:
        rows = ragtile.quantize(arguments["rows"], "fp8_1x128")
        for each in (rows, column_major(rows)):
            assert_rows_equal(ragtile.masked_moe(**arguments | {"rows": each}), expected)


def test_the_masked_layer_takes_plain_weights_and_can_leave_the_tail(device):
    layer, counts = masked_layer([3, 0, 8], 8, 128, 128, device)
    expected = torch.where(layer["topk_ids"] < 0, 7, ragtile.moe(**layer)).view(3, 8, 128)
    arguments = masked_arguments(layer, counts)
    out = torch.full_like(expected, 7)
    assert_rows_equal(ragtile.masked_moe(**arguments, out=out, zero_tail=False), expected)
    assert ragtile.masked_moe(
        **arguments | {"rows": arguments["rows"][:, :0], "counts": counts * 0}
    ).shape == (3, 0, 128)


@pytest.mark.parametrize("format", ["fp8_128x128", "nvfp4"])
def test_a_bad_count_is_refused_on_the_cpu_and_gives_nan_on_a_gpu(device, format):
    layer, counts = masked_layer([3, 0, 8], 8, 128, 128, device)
    arguments = masked_arguments(quantized(layer, format), counts + 1)
    if device.type == "cuda":
        assert ragtile.masked_moe(**arguments).isnan().all()
    else:
        with pytest.raises(ValueError, match=r"counts\[2\] is 9"):
            ragtile.masked_moe(**arguments)


def test_plain_rows_are_not_copied_along_with_unaligned_weights(device, monkeypatch):
    layer, counts = masked_layer([3, 0, 8], 8, 259, 77, device)
    layer = quantized(layer)
    expected = ragtile.moe(**layer), ragtile.masked_moe(**masked_arguments(layer, counts))
    down = layer["down"]
    layer["down"] = ragtile.Quantized(down.data.contiguous(), down.scales, down.format)
    copied, copy = [], formats.aligned_copy
    monkeypatch.setattr(formats, "aligned_copy", lambda x, to: copied.append(x) or copy(x, to))
    assert raw(ragtile.moe(**layer)) == raw(expected[0])
    assert raw(ragtile.masked_moe(**masked_arguments(layer, counts))) == raw(expected[1])
    assert [x.shape for x in copied] == [down.shape] * 2


def test_masked_rows_may_be_a_slice_of_a_larger_capacity(device):
    layer, counts = masked_layer([3, 0, 5], 8, 128, 128, device)
    arguments = masked_arguments(quantized(layer), counts)
    sliced = ragtile.masked_moe(**arguments | {"rows": arguments["rows"][:, :5]})
    assert raw(sliced) == raw(ragtile.masked_moe(**arguments)[:, :5])


def test_both_forms_compile_as_one_graph(device):
    layer, counts = masked_layer([3, 0, 8], 8, 128, 128, device)
    layer = quantized(ungated(layer))
    layer["hidden"].nan_to_num_()
    expert_map = torch.tensor([2, -1, 0], dtype=torch.int32, device=device)

    def both(out):
        tokens = ragtile.quantize(layer["hidden"], "fp8_1x128")
        ragtile.moe(**layer | {"hidden": tokens}, **RELU2, expert_map=expert_map, out=out)
        return ragtile.masked_moe(**masked_arguments(layer, counts), **RELU2)

    outs = [torch.empty_like(layer["hidden"]) for _ in range(2)]
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert raw(compiled(outs[0])) == raw(both(outs[1]))
    assert raw(outs[0]) == raw(outs[1])


@pytest.mark.gpu
def test_the_options_launch_no_kernel_of_their_own():
    layer, counts = masked_layer([3, 0, 8, 1, 0, 2], 4 * 2, 256, 128, "cuda")
    layer = quantized(layer)
    masked = masked_arguments(layer, counts)
    masked["rows"] = ragtile.quantize(masked["rows"], "fp8_1x128")
    few = only_tokens(layer, slice(3))
    out = torch.empty_like(few["hidden"])
    few["hidden"] = ragtile.quantize(few["hidden"], "fp8_1x128")
    expert_map = torch.arange(6, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ragtile.moe(**few, expert_map=expert_map, out=out)
        ragtile.masked_moe(**masked)
        torch.cuda.synchronize()
    routed = 3 if ragtile.gemm_kernels() == "hopper" else 4  # with the activations' quantizer
    launches = sum(e.device_type == torch.autograd.DeviceType.CUDA for e in profile.events())
    assert launches == routed + 2


UNLESS = "takes plain rows unless activation_format is"


def fp8_tokens(format="fp8_1x128"):
    return ragtile.quantize(torch.randn(4, 128), format)


@pytest.mark.parametrize(
    ("format", "changes", "error", "message"),
    [
        ("mxfp8", {"hidden": fp8_tokens()}, ValueError, "gate_up in mxfp8 takes plain rows$"),
        ("nvfp4", {"hidden": fp8_tokens()}, ValueError, f"nvfp4 {UNLESS} 'fp8_per_token'$"),
        ("mxfp4", {"hidden": fp8_tokens()}, ValueError, f"mxfp4 {UNLESS} 'fp8_per_token'$"),
        ("mxfp8", {"hidden": fp8_tokens("mxfp8")}, ValueError, "hidden has format mxfp8"),
        ("mxfp4", {"gated": False}, ValueError, r"down has shape .* I = 128\]"),
        ("mxfp4", {"gated": False, "clamp": 7}, ValueError, "no clamp"),
        ("mxfp4", {"gated": 0}, TypeError, "gated is 0"),
        ("mxfp4", {"expert_map": torch.arange(3)}, TypeError, "expert_map is torch.int64"),
        ("mxfp4", {"expert_map": [0, 1, 2]}, TypeError, "expert_map is of type list"),
        ("mxfp4", {"out": torch.empty(4, 64)}, ValueError, r"out has shape \[4, 64\]"),
        ("mxfp4", {"out": torch.bfloat16}, TypeError, "out is of type dtype"),
        ("mxfp4", {"out": torch.empty(128).expand(4, -1)}, ValueError, "out"),
        ("mxfp4", {"out": torch.empty(4, 128).requires_grad_()}, ValueError, "out requires a"),
    ],
)
def test_mistakes_are_named(format, changes, error, message):
    layer = quantized(random_layer(4, 3, 2, 128, 64, "cpu"), format)
    with pytest.raises(error, match=message):
        ragtile.moe(**layer | changes)


def test_a_call_that_cannot_give_gradients_refuses_them():
    layer, counts = masked_layer([1, 2], 2, 128, 64, "cpu")
    layer["down"].requires_grad_()
    for call in (
        lambda: ragtile.moe(**layer, out=torch.empty(4, 128)),
        lambda: ragtile.moe(**layer | {"hidden": fp8_tokens()}),
        lambda: ragtile.masked_moe(**masked_arguments(layer, counts)),
    ):
        with pytest.raises(ValueError, match="down requires a gradient"):
            call()
