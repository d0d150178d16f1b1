"""Plain BF16 weights, which are multiplied as they are."""

import pytest
import ragtile
import reference
import torch
from layers import exact_moe, only_tokens, quantized, random_layer, ungated
from operands import assert_rows_close, offsets
from ranks import one_rank
from reference import raw

AS_IS = {"activation_format": "bfloat16"}


def normal(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


def test_every_size_of_a_group_of_rows(device):
    sizes = list(range(301))
    x, weight = normal(sum(sizes) + 9, 136, device=device), normal(301, 264, 136, device=device)
    result = ragtile.grouped_gemm(x, weight, offsets(sizes, device))
    expected = [x[s].double() @ weight[g].double().T for g, s in enumerate(reference.spans(sizes))]
    assert_rows_close(result, torch.cat([*expected, result.new_zeros(9, 264)]))


@pytest.mark.parametrize(("n", "k"), [(1, 1), (131, 161), (2112, 520), (8, 0), (8200, 72)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_row_has_the_same_bits_in_any_batch(device, n, k, dtype):
    x, weight, bias = (normal(*shape, device=device) for shape in ((700, k), (n, k), (n,)))
    result = ragtile.gemm(x, weight, bias=bias, out_dtype=dtype)
    share = 1e-5 if dtype == torch.float32 else 0.004
    assert_rows_close(result, x.double() @ weight.double().T + bias, share)
    for rows in (1, 9, 17, 40, 100, 260):
        assert raw(ragtile.gemm(x[:rows], weight, bias=bias, out_dtype=dtype)) == raw(result[:rows])
    assert raw(ragtile.linear(x[:3].float(), weight, bias).to(dtype)) == raw(result[:3])


def test_a_weight_may_have_any_strides(device):
    x, weight = normal(5, 64, device=device), normal(40, 64, device=device)
    wider = torch.nn.functional.pad(weight, (8, 56))
    for view in (weight.T.contiguous().T, wider[:, 8:72], torch.nn.Parameter(weight, False)):
        assert raw(ragtile.linear(x, view)) == raw(ragtile.linear(x, weight))


@pytest.mark.parametrize(("h", "i"), [(256, 128), (400, 328), (161, 37)])
@pytest.mark.parametrize(
    "options",
    [{}, {"interleaved": True, "clamp": 1.0, "up_offset": 1.0}, {"gated": False}],
    ids=["usual", "interleaved", "ungated"],
)
def test_a_layer(device, h, i, options):
    layer = random_layer(900, 7, 3, h, i, device, biases=True)
    layer = layer if options.get("gated", True) else ungated(layer)
    result = ragtile.moe(**layer, **options, **AS_IS)
    assert_rows_close(result, exact_moe(**layer, **options), 0.007)
    for tokens in (1, 4, 17, 60, 200):
        few = ragtile.moe(**only_tokens(layer, slice(tokens)), **options, **AS_IS)
        assert raw(few) == raw(result[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("i", [384, 1400])
def test_a_layer_of_many_tiles(i):
    layer = random_layer(4000, 16, 4, 1024, i, "cuda")
    result = ragtile.moe(**layer, **AS_IS)
    assert_rows_close(result, exact_moe(**layer), 0.007)
    assert raw(ragtile.moe(**only_tokens(layer, slice(3)), **AS_IS)) == raw(result[:3])


def test_the_masked_forms_have_the_same_bits(device):
    layer = random_layer(1, 3, 1, 256, 192, device)
    stacks, rows = (layer["gate_up"], layer["down"]), normal(3, 80, 256, device=device)
    counts = torch.tensor([80, 0, 33], dtype=torch.int32, device=device)
    results = ragtile.masked_moe(rows, *stacks, counts, **AS_IS)
    products = ragtile.masked_grouped_gemm(rows, stacks[0], counts)
    for expert, count in enumerate(counts.tolist()):
        own, ids = rows[expert, :count], torch.full((count, 1), expert, device=device)
        expected = ragtile.moe(own, *stacks, ids, torch.ones_like(ids).float(), **AS_IS)
        assert torch.equal(results[expert, :count], expected)
        assert torch.equal(products[expert, :count], ragtile.linear(own, stacks[0][expert]))
        assert not results[expert, count:].any()


def test_a_module_and_compiled_code(device):
    layer = random_layer(9, 4, 2, 128, 64, device, biases=True)
    call = [layer.pop(name) for name in ("hidden", "topk_ids", "topk_weights")]
    module = ragtile.nn.Experts(**layer, **AS_IS)
    module.cache_weights()
    expected = ragtile.moe(call[0], topk_ids=call[1], topk_weights=call[2], **layer, **AS_IS)
    assert raw(module(*call)) == raw(expected)
    assert raw(torch.compile(module, fullgraph=True, backend="aot_eager")(*call)) == raw(expected)


def test_the_option_is_the_default_of_4_bits_and_plain_weights_otherwise_mean_fp8(device):
    layer = random_layer(9, 4, 2, 128, 128, device)
    assert raw(ragtile.moe(**layer)) == raw(ragtile.moe(**quantized(layer)))
    four_bits = quantized(layer, "nvfp4")
    assert raw(ragtile.moe(**four_bits, **AS_IS)) == raw(ragtile.moe(**four_bits))
    with pytest.raises(ValueError, match="'bfloat16', but gate_up has format fp8_128x128"):
        ragtile.moe(**quantized(layer), **AS_IS)


@pytest.mark.parametrize("name", ["hidden", "gate_up", "down", "topk_weights", "down_bias"])
def test_a_layer_refuses_gradients(device, name):
    layer = random_layer(3, 2, 1, 64, 32, device, biases=True)
    expected = ragtile.moe(**layer, **AS_IS)
    layer[name].requires_grad_()
    with pytest.raises(ValueError, match=f"{name} requires a gradient.*inference only"):
        ragtile.moe(**layer, **AS_IS)
    with torch.no_grad():
        assert raw(ragtile.moe(**layer, **AS_IS)) == raw(expected)


@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_linear_refuses_gradients(name):
    shapes = {"x": (2, 8), "weight": (4, 8), "bias": (4,)}
    call = {key: normal(*shape, device="cpu") for key, shape in shapes.items()}
    call[name].requires_grad_()
    with pytest.raises(ValueError, match=f"{name} requires a gradient.*inference only"):
        ragtile.linear(**call)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_weights_are_not_rounded_in_silence(dtype):
    layer = random_layer(3, 2, 1, 64, 32, "cpu", dtype)
    with pytest.raises(TypeError, match=f"gate_up is {dtype}; it must be torch.bfloat16"):
        ragtile.moe(**layer, **AS_IS)
    with pytest.raises(TypeError, match=f"weight is {dtype}; it must be torch.bfloat16"):
        ragtile.linear(layer["hidden"], layer["gate_up"][0])


def test_grouped_linear_follows_the_option(device):
    x, weight = normal(9, 136, device=device), normal(2, 24, 136, device=device)
    offs, bias = offsets([4, 5], device), normal(2, 24, device=device)
    result = ragtile.grouped_linear(x, weight, offs, bias=bias, **AS_IS)
    each = x.double() @ weight.double().mT + bias[:, None]
    assert_rows_close(result, torch.cat([each[0, :4], each[1, 4:]]))
    with pytest.raises(TypeError, match=r"weight is torch.float32; it must be torch.bfloat16"):
        ragtile.grouped_linear(x, weight.float(), offs, **AS_IS)
    with pytest.raises(ValueError, match=r"x requires a gradient.*inference only"):
        ragtile.grouped_linear(x.requires_grad_(), weight, offs, **AS_IS)


def test_expert_parallel_freezes_them(device):
    layer = random_layer(3, 2, 1, 64, 32, device, biases=True)
    expected = ragtile.moe(**layer, **AS_IS)
    call = [layer.pop(name) for name in ("hidden", "topk_ids", "topk_weights")]
    with one_rank(device):
        assert raw(ragtile.nn.ExpertParallel(**layer, **AS_IS)(*call)) == raw(expected)
