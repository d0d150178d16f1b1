"""INT4: its quantizers, its kinds of scales and zero points, and its products."""

import io
import itertools

import pytest
import ragtile
import reference
import torch
from layers import exact_moe, only_tokens, quantized, random_layer, with_gradients
from operands import assert_rows_close, assert_rows_equal, offsets
from reference import raw
from torch.nn.functional import pad

each_group = pytest.mark.parametrize("group", [32, 64, 128])
each_symmetry = pytest.mark.parametrize("symmetric", [True, False])
SCALE_DTYPES = torch.bfloat16, torch.float16, torch.float32


def in_groups(x, group):
    return pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))


def random_weight(shape, group, device, symmetric=True, dtype=torch.bfloat16, **layout):
    """A weight with scales of both signs, and its values from the definition."""
    codes = in_groups(torch.randint(0, 16, shape, dtype=torch.uint8), group)
    scales = ((torch.rand(codes.shape[:-1]) + 0.5) / 64).to(dtype)
    scales *= torch.randint(0, 2, scales.shape) * 2 - 1
    zeros = None if symmetric else torch.randint(0, 17, scales.shape, dtype=torch.uint8)
    values = (codes.float() - (8 if symmetric else zeros[..., None])) * scales.float()[..., None]
    even, odd = codes.flatten(-2).unflatten(-1, (-1, 2))[..., : -(-shape[-1] // 2), :].unbind(-1)
    data = even << 4 | odd if layout else odd << 4 | even
    q = ragtile.Quantized(data, scales, f"int4_g{group}", zero_points=zeros, shape=shape, **layout)
    return q.to(device), values.flatten(-2)[..., : shape[-1]].double()


def rounded_to_nearest(x, group, symmetric):
    groups = in_groups(x.float().cpu(), group)
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (span / 15).bfloat16().float()
    zeros = 8 if symmetric else (-low / scales).round()
    values = ((groups / scales + zeros).round().clamp(0, 15) - zeros) * scales
    return values.flatten(-2)[..., : x.shape[-1]]


def group_errors(q, x, importance=1):
    squares = (ragtile.dequantize(q, torch.float32).double() - x.double()) ** 2 * importance
    return in_groups(squares, int(q.format.removeprefix("int4_g"))).sum(-1)


@each_group
@each_symmetry
@pytest.mark.parametrize("dtype", SCALE_DTYPES)
def test_nearest_follows_its_definition(device, group, symmetric, dtype):
    x = (torch.randn(3, 37, 333) * torch.randn(37, 1).exp() + 0.5).to(device, dtype)
    for view in (x, x.mT.contiguous().mT, x[0, 0], x[None, :, :, :256]):
        q = ragtile.quantize(view, f"int4_g{group}", symmetric=symmetric)
        expected = rounded_to_nearest(view, group, symmetric)
        assert torch.equal(ragtile.dequantize(q, torch.float32).cpu(), expected)


@each_group
def test_only_an_asymmetric_weight_stores_zero_points(device, group):
    x, groups = torch.randn(16, 256, device=device), 16 * 256 // group
    assert ragtile.quantize(x, f"int4_g{group}").nbytes == 2048 + 2 * groups
    assert ragtile.quantize(x, f"int4_g{group}", symmetric=False).nbytes == 2048 + 3 * groups


@each_symmetry
@pytest.mark.parametrize("method", ["nearest", "search"])
def test_extreme_groups_stay_apart(device, symmetric, method):
    x = torch.randn(7, 32, device=device)
    x[0], x[1, 3], x[2, 3], x[3, 3] = 0, torch.nan, torch.inf, -torch.inf
    x[4] *= 3e38 / x[4].abs().max()
    x[5] *= 1e-44
    q = ragtile.quantize(x, "int4_g32", symmetric=symmetric, method=method)
    values = ragtile.dequantize(q, torch.float32)
    assert raw(values[0]) == raw(x[0])
    assert values[1:4].isnan().all()
    assert (values[5] == 0).all()
    assert_rows_close(values[[4, 6]].double(), x[[4, 6]].double(), 0.15)


@each_group
@each_symmetry
def test_the_search_gains_and_makes_no_group_worse(device, group, symmetric):
    x = torch.randn(2, 64, 400).bfloat16().to(device)
    importance = (2 * torch.randn(2, 400)).exp().to(device)
    options = {"format": f"int4_g{group}", "symmetric": symmetric}
    nearest = ragtile.quantize(x, **options)
    for given, gain in ((None, 0.95), (importance, 0.7)):
        q = ragtile.quantize(x, method="search", importance=given, **options)
        weights = 1 if given is None else given[:, None]
        ours, theirs = group_errors(q, x, weights), group_errors(nearest, x, weights)
        assert (ours <= theirs).all()
        assert ours.sum() < gain * theirs.sum()
        on_cpu = None if given is None else given.cpu()
        expected = ragtile.quantize(x.cpu(), method="search", importance=on_cpu, **options)
        assert raw(ragtile.dequantize(q)) == raw(ragtile.dequantize(expected))


@each_group
@each_symmetry
@pytest.mark.parametrize("dtype", SCALE_DTYPES)
def test_every_kind_of_scales_decodes_and_multiplies(device, group, symmetric, dtype):
    for (n, k), layout in itertools.product(
        [(256, 1024), (200, 833)], [{}, {"nibble_order": "high_first"}]
    ):
        weight, values = random_weight((2, n, k), group, device, symmetric, dtype, **layout)
        assert_rows_equal(ragtile.dequantize(weight, torch.float32), values)
        x = torch.randn(150, k).bfloat16().to(device)
        result = ragtile.grouped_gemm(x, weight, offsets([20, 130], device))
        expected = [x[:20].cpu().double() @ values[0].T, x[20:].cpu().double() @ values[1].T]
        assert_rows_close(result, torch.cat(expected), 0.005)
        for rows in (1, 12, 20):
            assert raw(ragtile.linear(x[:rows], weight[0])) == raw(result[:rows])


@each_group
def test_scales_and_zero_points_may_have_any_strides(device, group):
    weight, _ = random_weight((2, 136, 512), group, device, False, torch.float16)
    x, offs = torch.randn(90, 512).bfloat16().to(device), offsets([5, 85], device)
    for change in (lambda t: t.mT.contiguous().mT, lambda t: pad(t, (1, 0))[..., 1:]):
        scales, zeros = change(weight.scales), change(weight.zero_points)
        moved = ragtile.Quantized(weight.data, scales, weight.format, zero_points=zeros)
        assert raw(ragtile.grouped_gemm(x, moved, offs)) == raw(
            ragtile.grouped_gemm(x, weight, offs)
        )
        assert raw(ragtile.linear(x[:3], moved[1])) == raw(ragtile.linear(x[:3], weight[1]))


@each_symmetry
def test_every_size_of_a_group_of_rows(device, symmetric):
    sizes = list(range(301))
    weight, values = random_weight((301, 72, 256), 128 if symmetric else 32, device, symmetric)
    x = torch.randn(sum(sizes), 256).bfloat16()
    result = ragtile.grouped_gemm(x.to(device), weight, offsets(sizes, device))
    spans = enumerate(reference.spans(sizes))
    assert_rows_close(result, torch.cat([x[s].double() @ values[g].T for g, s in spans]), 0.005)


@each_group
@each_symmetry
def test_a_layer_and_its_gradients(device, group, symmetric):
    layer = random_layer(300, 6, 2, 384, 192, device, biases=True)
    layer = quantized(layer, f"int4_g{group}", symmetric=symmetric)
    dy = torch.randn(300, 384, device=device)
    ours, exact = (with_gradients(f, layer, dy) for f in (ragtile.moe, exact_moe))
    assert_rows_close(ours["result"], exact["result"], 0.01)
    assert_rows_close(ours["hidden"], exact["hidden"].double(), 0.1)
    assert raw(ragtile.moe(**layer)) == raw(ours["result"])
    for tokens in (1, 5, 20, 70):
        few = ragtile.moe(**only_tokens(layer, slice(tokens)))
        assert raw(few) == raw(ours["result"][:tokens])


def test_joining_different_kinds_keeps_every_value(device):
    kinds = itertools.product([True, False], SCALE_DTYPES[:2])
    weights, values = zip(*(random_weight((8, 96), 64, device, *k) for k in kinds), strict=True)
    for ours, theirs in ((ragtile.stack, torch.stack), (ragtile.cat, torch.cat)):
        assert_rows_equal(ragtile.dequantize(ours(weights), torch.float32), theirs(values))
    assert ragtile.stack([weights[1]] * 2).nbytes == 2 * weights[1].nbytes


@pytest.mark.parametrize("dtype", SCALE_DTYPES)
def test_a_module_keeps_its_weight_and_refuses_another_kind(device, dtype):
    weight, values = random_weight((16, 192), 64, device, False, dtype)
    layer, file = ragtile.nn.QuantizedLinear(weight).half().bfloat16(), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    assert_rows_equal(
        ragtile.dequantize(torch.load(file, weights_only=False).weight, torch.float32), values
    )
    x = torch.randn(3, 192, device=device)
    assert raw(layer(x)) == raw(ragtile.linear(x, weight))
    for other in set(itertools.product([True, False], SCALE_DTYPES)) - {(False, dtype)}:
        target = ragtile.nn.QuantizedLinear(random_weight((16, 192), 64, device, *other)[0])
        with pytest.raises(RuntimeError, match=r"Unexpected key.*weight_"):
            target.load_state_dict(layer.state_dict())


def test_bad_zero_points_are_refused():
    q = ragtile.quantize(torch.randn(4, 64), "int4_g32", symmetric=False)
    with pytest.raises(ValueError, match="symmetric is False, but nvfp4 has no zero points"):
        ragtile.quantize(torch.randn(4, 64), "nvfp4", symmetric=False)
    with pytest.raises(ValueError, match=r"zero_points has shape \[4, 1\]; it must be \[4, 2\]"):
        ragtile.Quantized(q.data, q.scales, q.format, zero_points=q.zero_points[:, :1])
    with pytest.raises(TypeError, match=r"zero_points is torch\.int8"):
        ragtile.Quantized(q.data, q.scales, q.format, zero_points=q.zero_points.char())
