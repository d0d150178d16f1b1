"""FP8 scales that a row or a matrix shares, and NVFP4 global scales that differ between rows."""

import io

import pytest
import ragtile
import reference
import torch
from checkpoints import values
from layers import exact_moe, only_tokens, quantized, quantized_weight, random_layer
from operands import FP8, assert_rows_close, offsets
from reference import raw

KINDS = ["per_channel", "per_tensor", "nvfp4"]


def sample(kind, shape, device="cpu", **layout):
    """A weight, and its values from the definition. NVFP4 has a global scale for each row."""
    w = torch.randn(shape) * (1 + 9 * torch.rand(*shape[:-2], 1, 1))
    if kind != "nvfp4":
        q = quantized_weight(w, kind)
        return q.to(device), reference.block_fp8_values(q).float()
    q = ragtile.quantize(w, kind, global_scale=1 / 16, **layout)
    factors = 2.0 ** torch.randint(-3, 3, (*shape[:-1], 1))
    per_row = ragtile.Quantized(
        q.data, q.scales, kind, global_scale=factors / 16, shape=shape, **layout
    )
    return per_row.to(device), values(q) * factors


def assert_decodes_to(q, expected):
    assert (q.shape, raw(values(q))) == (expected.shape, raw(expected))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("leading", [(), (1,), (3,), (2, 3)])
def test_dequantize(device, kind, leading):
    assert_decodes_to(*sample(kind, (*leading, 130, 259), device))


@pytest.mark.parametrize("kind", KINDS)
def test_the_scales_keep_their_size(device, kind):
    q, expected = sample(kind, (4, 3, 20, 320), device)
    scale_bytes = {"per_channel": 20 * 4, "per_tensor": 4, "nvfp4": 20 * (20 + 4)}[kind]
    file = io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    module = ragtile.nn.QuantizedLinear(q[1, 2]).to("cpu", torch.bfloat16)
    for result, wanted in (
        (q.to("cpu"), expected),
        (torch.load(file), expected),
        (q[1], expected[1]),
        (q[:, 0], expected[:, 0]),
        (q[[3, 0], 1:], expected[[3, 0], 1:]),
        (ragtile.stack([q[2], q[0]]), expected[[2, 0]]),
        (module.weight, expected[1, 2]),
    ):
        assert_decodes_to(result, wanted)
        assert result.nbytes == result.data.nbytes + result.shape[:-2].numel() * scale_bytes
    assert sum(part.nbytes for part in module.state_dict().values()) == q[1, 2].nbytes


@pytest.mark.parametrize("leading", [(), (2,)])
@pytest.mark.parametrize(
    ("kinds", "stacked", "joined"),
    [
        (("per_tensor", "per_tensor"), (1, 1), (40, 1)),
        (("per_tensor", "per_channel"), (20, 1), (40, 1)),
        (("per_channel", "per_channel"), (20, 1), (40, 1)),
        (("fp8_1x128", "per_tensor"), (20, 3), (40, 3)),
        (("per_channel", "fp8_1x128"), (20, 3), (40, 3)),
    ],
)
def test_joining_repeats_scales_only_as_far_as_it_must(device, leading, kinds, stacked, joined):
    parts, expected = zip(*(sample(k, (*leading, 20, 300), device) for k in kinds), strict=True)
    assert ragtile.stack(parts).scales.shape[-2:] == stacked
    assert_decodes_to(ragtile.stack(parts), torch.stack(expected))
    assert ragtile.cat(parts).scales.shape[-2:] == joined
    assert_decodes_to(ragtile.cat(parts), torch.cat(expected, -2))


def test_cat_of_equal_per_tensor_scales_keeps_one(device):
    q, expected = sample("per_tensor", (2, 20, 300), device)
    assert ragtile.cat([q, q]).scales.shape == (2, 1, 1)
    assert_decodes_to(ragtile.cat([q, q]), expected.repeat(1, 2, 1))


@pytest.mark.parametrize("leading", [(), (2,), (2, 1)])
@pytest.mark.parametrize("scale_layout", ["row_major", "swizzled"])
def test_cat_of_different_global_scales_gives_one_to_each_row(device, leading, scale_layout):
    def part(rows):
        w = rows * torch.randn(*leading, rows, 67, device=device)
        return ragtile.quantize(w, "nvfp4", scale_layout=scale_layout)

    parts = [part(rows) for rows in (96, 1, 0, 45)]
    expected = torch.cat([values(q) for q in parts], -2)
    joined = ragtile.cat([ragtile.cat(parts[:2]), *parts[2:]])
    assert joined.global_scale.shape == (*leading, 142, 1)
    assert_decodes_to(joined, expected)
    whole = part(142)
    assert ragtile.cat([whole, whole]).global_scale.shape == leading
    assert_decodes_to(ragtile.stack([whole, joined]), torch.stack([values(whole), expected]))


@pytest.mark.parametrize("kind", ["per_tensor", "nvfp4"])
def test_cat_on_the_meta_device_cannot_compare_scales_and_keeps_one_for_each_row(kind):
    q = quantized_weight(torch.ones(2, 4, 320), kind).to("meta")
    joined = ragtile.cat([q, q])
    assert (joined.global_scale if kind == "nvfp4" else joined.scales).shape == (2, 8, 1)


@pytest.mark.parametrize("sizes", [[2, 0, 5], [70, 300, 1]], ids=str)
@pytest.mark.parametrize("layout", [{}, {"scale_layout": "swizzled", "nibble_order": "high_first"}])
def test_gemms_with_a_global_scale_for_each_row(device, sizes, layout):
    b, weights = sample("nvfp4", (3, 331, 259), device, **layout)
    a, bias = torch.randn(3, max(sizes), 259).bfloat16(), torch.randn(3, 331)
    expected = a.double() @ weights.double().mT + bias[:, None]
    is_valid = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
    rows, a, bias = a[is_valid].to(device), a.to(device), bias.to(device)
    counts = torch.tensor(sizes, dtype=torch.int32, device=device)
    for scales in (b.global_scale, b.global_scale.repeat(1, 1, 3)[..., 1:2]):
        b.global_scale = scales
        result = ragtile.grouped_gemm(rows, b, offsets(sizes, device), bias=bias)
        assert_rows_close(result, expected[is_valid])
        result = ragtile.masked_grouped_gemm(a, b, counts, bias=bias)
        assert_rows_close(result, expected * is_valid[..., None])
        assert_rows_close(ragtile.linear(a[2], b[2], bias[2]), expected[2])


@pytest.mark.parametrize(
    ("h", "i", "gating"), [(256, 128, {}), (259, 77, {}), (288, 96, {"interleaved": True})]
)
def test_moe_with_a_gate_and_an_up_of_different_global_scales(device, h, i, gating):
    layer = random_layer(200, 4, 2, h, i, device, biases=True)
    for name in ("gate_up", "down"):
        first, second = layer[name].chunk(2, 1)
        layer[name] = ragtile.cat(ragtile.quantize(w, "nvfp4") for w in (first, 3 * second))
    whole = ragtile.moe(**layer, **gating)
    assert_rows_close(whole, exact_moe(**layer, **gating), 0.012)
    for count in (1, 9, 40):
        assert raw(ragtile.moe(**only_tokens(layer, slice(count)), **gating)) == raw(whole[:count])


def test_a_global_scale_for_each_row_compiles_and_gives_the_bits_of_one_for_each_matrix(device):
    layer = quantized(random_layer(9, 4, 2, 256, 128, device), "nvfp4")
    expected, q = ragtile.moe(**layer), layer["gate_up"]
    per_row = q.global_scale.view(4, 1, 1).expand(4, 256, 1)
    layer["gate_up"] = ragtile.Quantized(q.data, q.scales, "nvfp4", global_scale=per_row)
    torch.compiler.reset()
    assert raw(torch.compile(ragtile.moe, fullgraph=True)(**layer)) == raw(expected)


@pytest.mark.parametrize("shape", [(8, 1), (1, 1), (2, 8), (2, 8, 2), (2, 1, 3), (2, 4, 1), ()])
def test_other_shapes_of_scales_are_refused(shape):
    wanted = r"needs \[2, 8, 3\], or \[2, 8, 1\] per channel, or \[2, 1, 1\] per tensor"
    with pytest.raises(ValueError, match=wanted):
        ragtile.Quantized(torch.ones(2, 8, 300).to(FP8), torch.ones(shape), "fp8_1x128")


def test_only_the_constructor_takes_a_global_scale_for_each_row():
    x = torch.ones(2, 8, 32)
    with pytest.raises(ValueError, match=r"global_scale has shape \[2, 8, 1\].* 2 matrices$"):
        ragtile.quantize(x, "nvfp4", global_scale=torch.ones(2, 8, 1))
    q = ragtile.quantize(x, "nvfp4")
    with pytest.raises(ValueError, match=r"shape \[2, 8\].*\[2, 8, 1\] for one in each row"):
        ragtile.Quantized(q.data, q.scales, "nvfp4", global_scale=torch.ones(2, 8))
