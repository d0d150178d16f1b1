"""The quantizers' results, on every backend."""

import math

import numpy as np
import pytest
import ragtile
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOATS, FORMATS, random_values, raw

INF, NAN = math.inf, math.nan

# Format, the start of one block, its scale, and the start of its data.
KNOWN_BLOCKS = [
    ("nvfp4", [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "38", "07224466"),
    ("nvfp4", [6, -0.1, -0.0, 0], "38", "8708"),
    ("nvfp4", [0, -0.0], "00", "00"),
    ("nvfp4", [6.375, 1], "38", "27"),
    ("nvfp4", [7.125, 1], "3A", "27"),
    ("nvfp4", [6000, -448], "7E", "A7"),
    ("nvfp4", [6 * 2**-9, 2**-9], "01", "27"),
    ("nvfp4", [6 * 2**-10, -(2**-10)], "00", "00"),
    ("nvfp4", [11.25, 2.34375], "3F", "27"),
    ("nvfp4", [6.25, 2.5625], "38", "57"),
    ("nvfp4", [NAN, 6], "7F", "00"),
    ("mxfp8", [448, 1, -1], "7F", "7E38B8"),
    ("mxfp8", [450, 1], "80", "7630"),
    ("mxfp8", [448, 17, 19, 2**-10, -(2**-10), 3 * 2**-10], "7F", "7E585A008002"),
    ("mxfp8", [0, -0.0], "00", "0080"),
    ("mxfp8", [448 * 2**-127], "00", "7E"),
    ("mxfp8", [450 * 2**-127], "01", "76"),
    ("mxfp8", [2**-133], "00", "08"),
    ("mxfp8", [2**-100], "13", "78"),
    ("mxfp8", [INF, 1], "FF", "0000"),
    ("mxfp4", [6.5, 1], "80", "15"),
    ("mxfp4", [7, 1], "80", "16"),
    ("mxfp4", [4, -0.25], "7F", "86"),
    *(
        (format, *case)
        for format in ("fp8_1x128", "fp8_128x128")
        for case in [
            ([448, 1, -2], "3F800000", "7E38C0"),
            ([3, 1], "3BDB6DB7", "7E71"),
            ([1.1875, 0.890625], "3B2DB6DB", "7E7A"),
            ([0, -0.0], "00800000", "0080"),
            ([2**-40, 2**-41], "27124925", "7E76"),
        ]
    ),
]


def one_block(format, values, device):
    x = torch.zeros(1, reference.BLOCKS[format][1])
    x[0, : len(values)] = torch.tensor(values)
    return x.to(device)


def assert_same_values(actual, expected):
    """Equal bit for bit, but that any NaN matches any other, and that an overflow saturates."""
    limit = torch.finfo(expected.dtype).max
    actual, expected = actual.cpu(), expected.clamp(-limit, limit)
    assert actual.shape == expected.shape
    assert torch.equal(actual.isnan(), expected.isnan())
    assert raw(actual.nan_to_num(0, INF, -INF)) == raw(expected.nan_to_num(0, INF, -INF))


def assert_matches_reference(x, format, out_dtype=torch.bfloat16, **options):
    q = ragtile.quantize(x, format, **options)
    assert q.shape == x.shape
    matrices = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    given = options.get("global_scale")
    given = [given] * len(matrices) if not torch.is_tensor(given) else given.flatten().tolist()
    expected = [
        reference.quantize(matrix, format, scale, options.get("pow2_scales", False))
        for matrix, scale in zip(matrices, given, strict=True)
    ]
    data, scales = [e.codes for e in expected], [e.scales for e in expected]
    if reference.is_fp4(format):
        data = [reference.pack(codes, q.nibble_order) for codes in data]
    if q.scale_layout == "swizzled":
        scales = [reference.swizzle(matrix) for matrix in scales]
    assert raw(q.scales) == np.stack(scales).tobytes()
    assert raw(q.data) == np.stack(data).tobytes()
    if format == "nvfp4" and options.get("global_scale") is None:
        assert q.global_scale.shape == x.shape[:-2]
        assert q.global_scale.flatten().tolist() == [e.global_scale for e in expected]
    values = torch.from_numpy(np.stack([e.values for e in expected])).view(x.shape)
    assert_same_values(ragtile.dequantize(q, out_dtype), values.to(out_dtype))


@pytest.mark.parametrize(("format", "values", "scale", "data"), KNOWN_BLOCKS)
def test_known_blocks(device, format, values, scale, data):
    global_scale = 1.0 if format == "nvfp4" else None
    q = ragtile.quantize(one_block(format, values, device), format, global_scale=global_scale)
    assert raw(q.scales)[::-1] == bytes.fromhex(scale)
    assert raw(q.data) == bytes.fromhex(data).ljust(q.data.numel(), b"\0")


@pytest.mark.parametrize("exponent", [-40, -100, -140, 100])
def test_a_global_scale_of_any_size(device, exponent):
    x = one_block("nvfp4", [6 * 2.0**exponent, 2.0**exponent], device)
    q = ragtile.quantize(x, "nvfp4", global_scale=2.0**exponent)
    assert (raw(q.scales), raw(q.data)[:1]) == (b"\x38", b"\x27")


@pytest.mark.parametrize("format", FORMATS)
@given(
    leading=st.sampled_from([(), (), (1,), (3,), (2, 2)]),
    rows=st.integers(1, 4) | st.integers(1, 260),
    columns=st.integers(1, 300) | st.integers(1, 70).map(lambda count: 16 * count),
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
    kind=st.sampled_from(["normal", "wide", "sparse", "bits"]),
    draws=st.data(),
)
def test_any_tensor_matches_the_reference(
    device, format, leading, rows, columns, dtypes, kind, draws
):
    options = {}
    if format.startswith("fp8"):
        options["pow2_scales"] = draws.draw(st.booleans())
    else:
        options["scale_layout"] = draws.draw(st.sampled_from(["row_major", "swizzled"]))
    if reference.is_fp4(format):
        options["nibble_order"] = draws.draw(st.sampled_from(["low_first", "high_first"]))
    if format == "nvfp4":
        choices = [None, 0.003, 1e-30, 1e30, torch.rand(leading).to(device) + 0.01]
        options["global_scale"] = choices[draws.draw(st.integers(0, 4))]
    x = random_values(kind, (*leading, rows, columns), dtypes[0]).to(device)
    assert_matches_reference(x, format, dtypes[1], **options)


@pytest.mark.parametrize("format", FORMATS)
def test_tiny_and_huge_blocks(device, format):
    height, width = reference.BLOCKS[format]
    magnitudes = [0, 2**-133, 2**-120, torch.finfo(torch.bfloat16).max, torch.finfo().max]
    x = torch.tensor(magnitudes).repeat_interleave(width) * torch.linspace(-1, 1, width).repeat(5)
    x = x.expand(height, -1).to(device)
    assert_matches_reference(x, format, torch.float32)
    assert not ragtile.dequantize(ragtile.quantize(x, format)).isnan().any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("poison", [NAN, INF, -INF])
def test_nan_and_infinity_stay_visible_and_in_their_block(device, format, poison):
    height, width = reference.BLOCKS[format]
    x = torch.randn(3 * height, 3 * width, device=device)
    x[0, 0] = 9  # so that the default global scale does not move
    expected = ragtile.dequantize(ragtile.quantize(x, format)).cpu()
    expected[height : 2 * height, width : 2 * width] = NAN
    x[height, width + 5] = poison
    assert_same_values(ragtile.dequantize(ragtile.quantize(x, format)), expected)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_code_decodes_with_every_scale_byte(device, format, dtype):
    fp4 = reference.is_fp4(format)
    every = np.arange(256, dtype=np.uint8)
    codes = np.stack([every % 16, every // 16], 1).flatten() if fp4 else every
    e8m0 = np.append(reference.E8M0, NAN).astype(np.float32)
    steps = reference.decode(every, reference.E4M3) * np.float32(0.3) if format == "nvfp4" else e8m0
    with np.errstate(all="ignore"):
        expected = steps[:, None] * reference.decode(
            codes, reference.E2M1 if fp4 else reference.E4M3
        )

    like = ragtile.quantize(torch.zeros(256, len(codes)), format)
    data = torch.from_numpy(every).view(like.data.dtype).expand(like.data.shape)
    scales = torch.from_numpy(every).view(like.scales.dtype)[:, None].expand(like.scales.shape)
    q = ragtile.Quantized(data, scales, format, global_scale=0.3 if format == "nvfp4" else None)
    assert_same_values(ragtile.dequantize(q.to(device), dtype), torch.tensor(expected).to(dtype))


@pytest.mark.parametrize("format", FORMATS)
def test_strides_and_alignment_change_no_byte(device, format):
    x = torch.randn(130, 260, dtype=torch.bfloat16, device=device)
    for view in (
        x.T,
        x[:, ::2],
        x[:1].expand(5, -1),
        x.flatten()[1:257].view(2, 128),
        x.view(2, 65, 2, 130).permute(2, 0, 1, 3),
        x.view(10, 13, 260)[:, :7],
    ):
        assert_matches_reference(view, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (0, 4, 32), (2, 0, 32), (2, 0, 3, 32)])
def test_empty_tensors(device, format, shape):
    q = ragtile.quantize(torch.empty(shape, device=device), format)
    assert ragtile.dequantize(q).shape == shape
    assert q.global_scale is None or (q.global_scale == 1).all()


@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp4", "nvfp4"])
def test_a_vector_is_one_row(device, format):
    x = torch.randn(301, device=device)
    q, row = ragtile.quantize(x, format), ragtile.quantize(x[None], format)
    assert (q.shape, q.scales.shape) == (x.shape, row.scales.shape[1:])
    assert torch.equal(ragtile.dequantize(q), ragtile.dequantize(row)[0])


def test_more_matrices_than_a_grid_is_high(device):
    x = torch.randn(70_001, 1, 16, device=device)
    q = ragtile.quantize(x, "nvfp4")
    assert torch.equal(q.global_scale.cpu(), x.abs().amax((1, 2)).cpu() / 2688)
    last = ragtile.quantize(x[-1], "nvfp4")
    assert torch.equal(ragtile.dequantize(q)[-1], ragtile.dequantize(last))


@pytest.mark.parametrize("format", ["fp8_1x128", "nvfp4"])
def test_more_elements_than_32_bits_count(device, format):
    x = torch.empty(262145, 8192, dtype=torch.bfloat16, device=device)
    x[-1].normal_()
    options = {"global_scale": 0.01} if format == "nvfp4" else {}
    q, row = ragtile.quantize(x, format, **options), ragtile.quantize(x[-1:], format, **options)
    assert (raw(q.data[-1]), raw(q.scales[-1])) == (raw(row.data), raw(row.scales))
    if device.type == "cuda":
        assert torch.equal(ragtile.dequantize(q)[-1:], ragtile.dequantize(row))


def test_subnormals_survive_flush_to_zero_mode():
    x = one_block("mxfp8", [2**-133], "cpu")
    torch.set_flush_denormal(True)
    try:
        q = ragtile.quantize(x, "mxfp8")
    finally:
        torch.set_flush_denormal(False)
    assert raw(q.data)[0] == 0x08


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8_1x128", {}),
        ("mxfp8", {}),
        ("mxfp4", {}),
        ("nvfp4", {"global_scale": 1.0}),
        ("nvfp4", {"global_scale": 0.0123}),
        ("nvfp4", {"global_scale": 3.3e-30}),
    ],
)
def test_cpu_and_gpu_agree_on_every_pair_of_bf16_maximum_and_element(format, options):
    width = reference.BLOCKS[format][1]
    for maxima in torch.arange(0x7F80, dtype=torch.int16, device="cuda").split(2048):
        count = int(maxima[-1]) // (width - 1) + 1
        magnitudes = torch.arange(count * (width - 1), device="cuda").view(count, width - 1)
        tops = maxima.view(-1, 1, 1)
        elements = magnitudes.clamp(max=0x7F80).short().minimum(tops)
        blocks = torch.cat([tops.expand(-1, count, 1), elements], 2).view(torch.bfloat16)
        x = torch.cat([blocks, -blocks]).flatten(1)
        on_gpu = ragtile.quantize(x, format, **options)
        on_cpu = ragtile.quantize(x.cpu(), format, **options).to("cuda")
        assert torch.equal(on_gpu.data.view(torch.uint8), on_cpu.data.view(torch.uint8))
        assert torch.equal(on_gpu.scales.view(torch.uint8), on_cpu.scales.view(torch.uint8))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_replays_with_new_values(format):
    x = torch.full((129, 80), 1000.0, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ragtile.dequantize(ragtile.quantize(x, format))
    for _ in range(2):
        graph.replay()
        assert torch.equal(result, ragtile.dequantize(ragtile.quantize(x, format)))
        x.normal_()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "options",
    [{"format": f} for f in FORMATS] + [{"format": "fp8_1x128", "pow2_scales": True}],
    ids=str,
)
def test_a_finite_value_never_decodes_to_infinity(device, dtype, options):
    limit = torch.finfo(dtype).max
    x = torch.tensor([[limit, -limit, 0.875 * limit]], dtype=dtype, device=device)
    values = ragtile.dequantize(ragtile.quantize(x, **options), dtype)
    torch.testing.assert_close(values, x, rtol=0.15, atol=0)


def test_an_infinite_scale_or_a_global_scale_of_zero_gives_nan(device):
    x = torch.ones(2, 128, device=device)
    q = ragtile.quantize(x, "fp8_1x128")
    q.scales[1] = INF
    assert ragtile.dequantize(q).isnan().sum(1).tolist() == [0, 128]
    x[0] = 0
    q = ragtile.quantize(x, "nvfp4", global_scale=x[0, 0].clone())
    assert ragtile.dequantize(q).isnan().sum(1).tolist() == [0, 128]
