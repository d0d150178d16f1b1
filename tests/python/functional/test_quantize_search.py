"""`quantize(..., method="search")`, on every backend."""

import math

import numpy as np
import pytest
import ragtile
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOATS, parts, random_values, raw

pytestmark = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])

# Steps from the usual scale's code.
CANDIDATES = {"mxfp4": (-1, 0), "nvfp4": range(-2, 7)}


def search(x, format, **options):
    return ragtile.quantize(x, format, method="search", **options)


def block_sums(values, format):
    width = reference.BLOCKS[format][1]
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % width))
    return padded.unflatten(-1, (-1, width)).sum(-1)


def block_errors(q, x, importance):
    squares = (ragtile.dequantize(q, torch.float32).cpu().double() - x.cpu().double()) ** 2
    weights = 1 if importance is None else importance.cpu().double().unsqueeze(-2)
    return block_sums(squares * weights, q.format)


def least_errors(x, format, global_scale, importance):
    """Of each block of a matrix, over all its candidates, in float64."""
    usual = reference.quantize(x, format, global_scale).scales.astype(int)
    table = reference.E8M0 if format == "mxfp4" else reference.E4M3 * global_scale
    values, errors = x.cpu().double().numpy(), []
    for step in CANDIDATES[format]:
        scales = table[np.clip(usual + step, 1, len(table) - 1)]
        scales = scales.repeat(reference.BLOCKS[format][1], 1)[:, : x.shape[1]]
        rounded = reference.decode(
            reference.encode(values / scales, reference.E2M1), reference.E2M1
        )
        squares = torch.from_numpy((rounded * scales - values) ** 2)
        errors.append(block_sums(squares * importance.cpu().double(), format))
    return torch.stack(errors).amin(0)


def assert_no_block_is_worse(x, format, **options):
    q = search(x, format, **options)
    importance = options.pop("importance", None)
    nearest = ragtile.quantize(x, format, **options | {"global_scale": q.global_scale})
    ours, theirs = (block_errors(each, x, importance) for each in (q, nearest))
    assert (ours <= theirs)[~theirs.isnan()].all()
    assert torch.equal(ragtile.dequantize(q).isnan(), ragtile.dequantize(nearest).isnan())
    return q


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [7, 256, 1101])
@pytest.mark.parametrize("leading", [None, (), (3,)], ids=["plain", "shared", "each"])
def test_each_block_has_the_least_error_of_its_candidates(device, format, dtype, columns, leading):
    x = torch.randn(3, 33, columns, device=device).to(dtype)
    importance = None if leading is None else torch.randn(*leading, columns, device=device) ** 4
    q = search(x, format, importance=importance)
    errors = block_errors(q, x, importance)
    weights = torch.ones(3, columns) if importance is None else importance.expand(3, -1)
    for index, matrix in enumerate(x):
        scale = None if format == "mxfp4" else q.global_scale[index].item()
        least = least_errors(matrix, format, scale, weights[index])
        energy = block_sums((matrix.double() ** 2 * weights[index].to(device)).cpu(), format)
        assert ((errors[index] - least).abs() <= 2e-6 * energy).all()


def test_the_error_falls(device, format):
    x = torch.randn(64, 512, device=device)
    q, nearest = search(x, format), ragtile.quantize(x, format)
    share = block_errors(q, x, None).sum() / block_errors(nearest, x, None).sum()
    assert share < {"mxfp4": 0.95, "nvfp4": 0.75}[format]
    if format == "nvfp4":
        assert q.global_scale.cpu() == x.abs().amax().cpu() / 1536


def draw_call(draws, format, device):
    leading = draws.draw(st.sampled_from([(), (), (1,), (3,), (2, 2)]))
    rows = draws.draw(st.integers(1, 4) | st.integers(1, 140))
    columns = draws.draw(st.integers(1, 300) | st.integers(1, 70).map(lambda count: 16 * count))
    kind = draws.draw(st.sampled_from(["normal", "wide", "sparse", "bits"]))
    x = random_values(kind, (*leading, rows, columns), draws.draw(st.sampled_from(FLOATS)))
    options = {
        "scale_layout": draws.draw(st.sampled_from(["row_major", "swizzled"])),
        "nibble_order": draws.draw(st.sampled_from(["low_first", "high_first"])),
    }
    if format == "nvfp4":
        options["global_scale"] = draws.draw(st.sampled_from([None, None, 0.003, 1e-30, 1e30]))
    if draws.draw(st.booleans()):
        shape = (*draws.draw(st.sampled_from([(), leading])), columns)
        kind = draws.draw(st.sampled_from(["normal", "wide", "sparse", "bits"]))
        options["importance"] = random_values(kind, shape, torch.float32).abs().nan_to_num()
        options["importance"] = options["importance"].to(device)
    return x.to(device), options


@given(draws=st.data())
def test_no_block_is_worse_than_nearest(device, format, draws):
    x, options = draw_call(draws, format, device)
    assert_no_block_is_worse(x, format, **options)


@pytest.mark.gpu
@given(draws=st.data())
def test_cpu_and_gpu_give_the_same_bytes(format, draws):
    x, options = draw_call(draws, format, "cuda")
    on_cpu = {
        key: value.cpu() if torch.is_tensor(value) else value for key, value in options.items()
    }
    assert parts(search(x, format, **options)) == parts(search(x.cpu(), format, **on_cpu))


@pytest.mark.gpu
@pytest.mark.parametrize("weighted", [False, True])
def test_cpu_and_gpu_agree_on_many_blocks(format, weighted):
    x = torch.randn(2048, 2048).bfloat16()
    importance = torch.rand(2048) if weighted else None
    on_gpu = search(x.cuda(), format, importance=importance.cuda() if weighted else None)
    assert parts(on_gpu) == parts(search(x, format, importance=importance))


@pytest.mark.parametrize("factor", [2.0**-147, 2.0**-140, 2.0**-126, 2.0**120])
def test_importance_of_any_size_makes_no_block_worse(device, format, factor):
    importance = (torch.rand(512) * 8 * factor).to(device)
    assert_no_block_is_worse(torch.randn(64, 512, device=device), format, importance=importance)


@pytest.mark.parametrize("magnitude", [2**-133, 2**-120, 2**-115, 2.0**121, torch.finfo().max])
def test_tiny_and_huge_values(device, format, magnitude):
    x = (torch.rand(64, 256, dtype=torch.float64) * 2 - 1) * magnitude
    assert_no_block_is_worse(x.float().to(device), format)


def test_values_that_are_already_quantized_stay_exact(device, format):
    nearest = ragtile.quantize(torch.randn(64, 512, device=device), format)
    x = ragtile.dequantize(nearest, torch.float32)
    q = assert_no_block_is_worse(x, format, global_scale=nearest.global_scale)
    assert torch.equal(ragtile.dequantize(q, torch.float32), x)


def test_blocks_with_nothing_to_gain_keep_the_bytes_of_nearest(device, format):
    x = torch.randn(5, 64, device=device)
    x[0], x[1, ::16], x[2, ::16] = 0, math.nan, -math.inf
    options = {"global_scale": 0.01 if format == "nvfp4" else None}
    nearest = ragtile.quantize(x, format, **options)
    assert parts(search(x[:3], format, **options)) == parts(
        ragtile.quantize(x[:3], format, **options)
    )
    unimportant = torch.zeros(64, device=device)
    assert parts(search(x, format, importance=unimportant, **options)) == parts(nearest)


def test_each_matrix_follows_its_own_importance(device, format):
    x, importance = (
        torch.randn(2, 3, 5, 96, device=device),
        torch.rand(2, 3, 96, device=device) ** 8,
    )
    options = {"global_scale": 0.01 if format == "nvfp4" else None}
    q = search(x, format, importance=importance, **options)
    pairs = zip(x.flatten(0, 1), importance.flatten(0, 1), strict=True)
    each = [search(matrix, format, importance=own, **options) for matrix, own in pairs]
    assert raw(q.scales) == b"".join(raw(own.scales) for own in each)
    assert raw(q.data) == b"".join(raw(own.data) for own in each)


def test_importance_of_any_float_type_and_strides(device, format):
    x = torch.randn(3, 9, 100, device=device)
    wide = torch.rand(3, 201, device=device)
    for view in (wide[:, 1::2], wide[0, 1:101], wide[0, :1].expand(3, 100), wide[:, :100].half()):
        expected = search(x, format, importance=view.float().contiguous().clone())
        assert parts(search(x, format, importance=view)) == parts(expected)
    assert parts(search(x, format, importance=torch.ones_like(x[0, 0]))) == parts(search(x, format))


@pytest.mark.parametrize("shape", [(0, 32), (5, 0), (0, 4, 32), (2, 0, 3, 32), (37,)])
def test_empty_tensors_and_vectors(device, format, shape):
    importance = torch.ones(*shape[:-2], shape[-1], device=device)
    q = search(torch.ones(shape, device=device), format, importance=importance)
    assert ragtile.dequantize(q).shape == shape


@pytest.mark.parametrize("value", [-1.0, -1e-45, math.nan, math.inf])
def test_a_bad_value_of_importance_is_named(device, format, value):
    x, importance = torch.ones(2, 4, 32, device=device), torch.ones(2, 32, device=device)
    importance[1, 7] = value
    message = r"importance is \S+ for column 7 of matrix 1; it must be finite and not negative"
    with pytest.raises(ValueError, match=message):
        search(x, format, importance=importance)


def test_other_bad_arguments_are_named(device, format):
    x, ones = torch.ones(2, 4, 32, device=device), torch.ones(32, device=device)
    for shape in ((), (31,), (4, 32), (1, 32), (2, 4, 32)):
        with pytest.raises(ValueError, match=r"importance has shape .* \[32\].* or \[2, 32\]"):
            search(x, format, importance=x.new_ones(shape))
    for importance, error, message in (
        ([1.0] * 32, TypeError, "importance is of type list"),
        (ones.long(), TypeError, "importance is torch.int64"),
        (ones.to("meta"), ValueError, "importance is on meta"),
        (ones.clone().requires_grad_(), ValueError, "importance requires a gradient"),
    ):
        with pytest.raises(error, match=message):
            search(x, format, importance=importance)
    with pytest.raises(ValueError, match="importance is given, but method is 'nearest'"):
        ragtile.quantize(x, format, importance=ones)
    with pytest.raises(ValueError, match="method is 'gptq'; it must be one of nearest, search"):
        ragtile.quantize(x, format, method="gptq")
    able = "mxfp4, nvfp4, int4_g32, int4_g64, int4_g128"
    with pytest.raises(ValueError, match=f"mxfp8 has no search; only {able} have one"):
        search(x, "mxfp8")


def test_the_search_compiles(device, format):
    def both(x, importance):
        return search(x, format), search(x, format, importance=importance)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True)
    for shape in ((2, 5, 100), (3, 9, 64)):
        arguments = torch.randn(shape, device=device), torch.rand(shape[::2], device=device)
        assert list(map(parts, compiled(*arguments))) == list(map(parts, both(*arguments)))
    with pytest.raises(ValueError, match="it must be finite and not negative"):
        compiled(arguments[0], -arguments[1])


@pytest.mark.gpu
def test_a_graph_replays_with_new_importance(format):
    x, importance = torch.randn(129, 80, device="cuda"), torch.ones(80, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = search(x, format, importance=importance)
    importance.uniform_()
    graph.replay()
    assert parts(q) == parts(search(x, format, importance=importance))
