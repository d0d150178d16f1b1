"""Indexing, `stack` and `cat` must decode to exactly the values of their parts."""

import pytest
import ragtile
import torch
from layers import WEIGHT_LAYOUTS, quantized, random_layer
from ragtile import _native
from reference import raw
from versions import is_before

LAYOUTS = [*WEIGHT_LAYOUTS, {"format": "fp8_1x128"}]


def values(q):
    return ragtile.dequantize(q, torch.float32)


def random_stack(shape, device, **layout):
    """Each matrix has its own size, and so its own global scale."""
    sizes = 1 + 9 * torch.rand(*shape[:-2], 1, 1)
    return ragtile.quantize((torch.randn(shape) * sizes).to(device), **layout)


def assert_decodes_to(q, expected):
    assert (q.shape, raw(values(q))) == (expected.shape, raw(expected))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_indexing_a_stack(device, layout):
    q = random_stack((4, 3, 130, 67), device, **layout)
    mask = torch.tensor([True, False, True, True], device=device)
    for index in (2, -1, slice(1, 4, 2), slice(0), (1, 2), (1, ...), None, ([3, 0, 3], 1), mask):
        assert_decodes_to(q[index], values(q)[index])
    assert q[0, 0].data.data_ptr() == q.data.data_ptr()
    assert _native.has_aligned_rows(q[[3, 0], 1].data)
    assert len(list(q)) == 4


def test_one_global_scale_serves_every_matrix_of_a_slice_and_of_a_stack():
    q = ragtile.quantize(torch.randn(3, 8, 32), "nvfp4", global_scale=0.01)
    assert_decodes_to(q[1:], values(q)[1:])
    assert_decodes_to(ragtile.stack([q, q]), torch.stack([values(q)] * 2))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("leading", [(), (2,)])
def test_stack(device, layout, leading):
    parts = [random_stack((*leading, 130, 67), device, **layout) for _ in range(3)]
    assert_decodes_to(ragtile.stack(parts), torch.stack([values(part) for part in parts]))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("leading", [(), (2,)])
def test_cat_gives_the_bytes_of_quantizing_the_whole(device, layout, leading):
    rows = [256, 0, 128, 45] if layout["format"] == "fp8_128x128" else [96, 0, 161, 45]
    x = torch.randn(*leading, sum(rows), 163, device=device)
    whole = ragtile.quantize(x, **layout)
    options = layout | {"global_scale": whole.global_scale}
    joined = ragtile.cat(ragtile.quantize(part, **options) for part in x.split(rows, -2))
    assert (raw(joined.data), raw(joined.scales)) == (raw(whole.data), raw(whole.scales))
    assert_decodes_to(joined, values(whole))
    assert _native.has_aligned_rows(joined.data)


def test_a_layer_from_separate_gate_and_up_matrices(device):
    layer = quantized(random_layer(9, 3, 2, 64, 128, device))
    halves = [values(layer["gate_up"])[:, rows] for rows in (slice(128), slice(128, None))]
    gate, up = ([ragtile.quantize(m, "fp8_128x128") for m in half] for half in halves)
    gate_up = ragtile.cat([ragtile.stack(gate), ragtile.stack(up)])
    expected = ragtile.quantize(torch.cat(halves, 1), "fp8_128x128")
    results = [ragtile.moe(**layer | {"gate_up": weights}) for weights in (gate_up, expected)]
    assert raw(results[0]) == raw(results[1])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_indexing_and_joining_compile_whole(device, layout):
    if device.type == "cpu" and layout["format"].startswith("mx") and is_before("torch", "2.12"):
        pytest.skip("this Inductor has no E8M0 on the CPU")

    def rearrange(q):
        return q[[2, 0]], ragtile.stack([q[1], q[0]]), ragtile.cat([q[:2], q[1:]])

    q = random_stack((3, 128, 67), device, **layout)
    torch.compiler.reset()
    results = torch.compile(rearrange, fullgraph=True)(q)
    for result, expected in zip(results, rearrange(q), strict=True):
        assert_decodes_to(result, values(expected))


def test_meta_tensors_can_be_indexed_and_joined():
    q = ragtile.quantize(torch.ones(2, 4, 67, device="meta"), "mxfp4")
    assert q[[1, 0, 1]].shape == (3, 4, 67)
    assert ragtile.stack([q[0], q[1]]).shape == (2, 4, 67)
    assert ragtile.cat([q, q]).shape == (2, 8, 67)


def test_nbytes_counts_the_data_and_all_scales():
    assert ragtile.quantize(torch.ones(3, 10, 32), "nvfp4").nbytes == 3 * (10 * (16 + 2) + 4)
    assert ragtile.quantize(torch.ones(130, 5), "fp8_128x128").nbytes == 130 * 5 + 2 * 4


def ones(*shape, format="mxfp4", times=1, **options):
    return ragtile.quantize(times * torch.ones(shape), format, **options)


@pytest.mark.parametrize(
    ("join", "parts", "error", "message"),
    [
        (ragtile.cat, [ones(96, 8, format="fp8_128x128")] * 2, ValueError, "96 rows.*dequantize"),
        (ragtile.cat, [ones(4, 31), ones(4, 32)], ValueError, "only their rows may differ"),
        (ragtile.cat, [ones(4, 32), ones(1, 4, 32)], ValueError, r"qs\[1\] has shape \[1, 4, 32\]"),
        (ragtile.cat, ones(2, 4, 32), TypeError, "must be a list"),
        (ragtile.stack, [ones(4, 32), ones(5, 32)], ValueError, "must be equal"),
        (ragtile.stack, [ones(4, 32), ones(4, 32, format="mxfp8")], ValueError, "format mxfp8"),
        (ragtile.stack, [ones(4, 8), ones(4, 8, nibble_order="high_first")], ValueError, "nibble"),
        (ragtile.stack, [ones(32)], ValueError, "must hold matrices"),
        (ragtile.stack, [torch.ones(4, 32)], TypeError, r"qs\[0\] is of type Tensor"),
        (ragtile.stack, [], ValueError, "qs is empty"),
    ],
)
def test_parts_that_cannot_be_joined_exactly_are_refused(join, parts, error, message):
    with pytest.raises(error, match=message):
        join(parts)


def test_rows_and_columns_cannot_be_indexed():
    with pytest.raises(TypeError, match="only a stack"):
        ones(4, 32)[0]
    with pytest.raises(IndexError, match="rows and columns cannot be indexed"):
        ones(2, 4, 32)[0, 1]


@pytest.mark.parametrize("last", [0, slice(None, None, 2), None])
def test_an_index_after_an_ellipsis_is_not_taken_for_a_choice_of_matrices(last):
    with pytest.raises(IndexError, match="rows and columns cannot be indexed"):
        ones(2, 4, 32)[..., last]
