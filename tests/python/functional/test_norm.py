"""`norm_linear` and `norm_route`, and the dense products of few rows that they ride in."""

import pytest
import ragtile
import torch
from layers import quantized_weight
from operands import assert_rows_close
from reference import raw

WEIGHTS = {
    "bfloat16": None,
    **{name: {"format": name} for name in ("fp8_128x128", "fp8_1x128", "per_channel", "mxfp8")},
    "mxfp4": {"format": "mxfp4", "nibble_order": "high_first"},
    "nvfp4": {"format": "nvfp4", "scale_layout": "swizzled"},
    "int4_g32": {"format": "int4_g32", "symmetric": False},
    "int4_g128": {"format": "int4_g128"},
}
BATCHES = 1, 2, 4, 7, 8, 9, 16, 17, 27


def normal(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def random_weight(name, n, k, device):
    weight = normal(n, k, device=device)
    return weight if name == "bfloat16" else quantized_weight(weight, **WEIGHTS[name])


def random_norm(tokens, k, device, dtype=torch.bfloat16, has_residual=True):
    x = normal(tokens, k, device=device) * normal(tokens, 1, device=device).exp()
    residual = normal(tokens, k, device=device) if has_residual else None
    return x, ragtile.Norm(normal(k, device=device, dtype=dtype), 1e-2, residual)


def first_rows(x, norm, count):
    return x[:count], norm._replace(
        residual=None if norm.residual is None else norm.residual[:count]
    )


def normalized_by(x, norm):
    return ragtile.norm_route(x, norm, x.new_ones(1, x.shape[-1]), 1)[2]


@pytest.mark.parametrize("k", [2048, 2880, 16384, 77])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("has_residual", [True, False])
def test_the_norm_follows_its_definition(device, k, dtype, has_residual):
    x, norm = random_norm(70, k, device, dtype, has_residual)
    router = normal(40, k, device=device) / k**0.5
    weights, ids, normalized, total = ragtile.norm_route(x, norm, router, 3)
    assert torch.equal(total, x + norm.residual if has_residual else x)
    exact = torch.rms_norm(total.double(), [k], norm.weight.double(), norm.eps)
    torch.testing.assert_close(normalized.double(), exact, rtol=2**-8 * 1.01, atol=1e-30)
    assert [raw(weights), raw(ids)] == [*map(raw, ragtile.route(normalized, router, 3))]
    for count in BATCHES:
        few = ragtile.norm_route(*first_rows(x, norm, count), router, 3)
        assert [*map(raw, few)] == [raw(t[:count]) for t in (weights, ids, normalized, total)]


@pytest.mark.parametrize("shape", [(1, 2048), (2, 3, 200), (40, 7168)])
def test_the_normalized_rows_can_come_quantized(device, shape):
    x, norm = (
        normal(*shape, device=device),
        random_norm(0, shape[-1], device, has_residual=False)[1],
    )
    call = x, norm, normal(16, shape[-1], device=device), 2
    weights, _, normalized, _ = ragtile.norm_route(*call, scoring="sigmoid")
    same, _, rows, _ = ragtile.norm_route(*call, scoring="sigmoid", activation_format="fp8_1x128")
    expected = ragtile.quantize(normalized, "fp8_1x128")
    assert [*map(raw, (same, rows.data, rows.scales))] == [
        *map(raw, (weights, expected.data, expected.scales))
    ]


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize(("n", "k"), [(272, 2048), (131, 7168), (40, 161), (16, 1416)])
def test_a_row_of_a_linear_layer_has_the_same_bits_in_any_batch(device, name, n, k):
    weight, bias = random_weight(name, n, k, device), normal(n, device=device)
    x, norm = random_norm(700 if device.type == "cuda" else 18, k, device)
    normalized = normalized_by(x, norm)
    expected = ragtile.linear(normalized, weight, bias)
    values = weight if name == "bfloat16" else ragtile.dequantize(weight, torch.float32)
    exact = normalized.double() @ values.double().T + bias
    assert_rows_close(expected, exact, 0.07 if "fp8_" in name or "channel" in name else 0.006)
    for count in BATCHES if device.type == "cuda" else (1, 9):
        assert raw(ragtile.linear(normalized[:count], weight, bias)) == raw(expected[:count])
        out, total = ragtile.norm_linear(*first_rows(x, norm, count), weight, bias)
        assert raw(out) == raw(expected[:count])
        assert torch.equal(total, (x + norm.residual)[:count])


def test_any_layout_and_compiled_code_give_the_same_bits(device):
    x, norm = random_norm(4, 256, device)
    weight = random_weight("fp8_128x128", 64, 256, device)
    expected = [*map(raw, ragtile.norm_linear(x, norm, weight))]
    turned = ragtile.Norm(
        norm.weight.repeat_interleave(2)[::2], norm.eps, norm.residual.T.contiguous().T
    )
    assert [*map(raw, ragtile.norm_linear(x.T.contiguous().T, turned, weight))] == expected
    compiled = torch.compile(ragtile.norm_linear, fullgraph=True, backend="aot_eager")
    stacked = norm._replace(residual=norm.residual.view(2, 2, -1))
    assert [*map(raw, compiled(x.view(2, 2, -1), stacked, weight))] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_a_chain_of_layers_replays_in_a_graph(tokens):
    x, norm = random_norm(tokens, 1024, "cuda")
    weight, router = (
        random_weight("fp8_128x128", 1024, 1024, "cuda"),
        normal(64, 1024, device="cuda"),
    )

    def chain():
        rows, total, choices = x, norm.residual, []
        for _ in range(6):
            rows, total = ragtile.norm_linear(rows, norm._replace(residual=total), weight)
            *choice, rows, total = ragtile.norm_route(
                rows, norm._replace(residual=total), router, 4
            )
            choices += choice
        return [rows, total, *choices]

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = chain()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert [*map(raw, results)] == [*map(raw, chain())]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"eps": -1.0}, ValueError, "norm.eps is -1"),
        (
            {"weight": torch.ones(3)},
            ValueError,
            r"norm.weight has shape \[3\]; it must be \[K = 8\]",
        ),
        ({"residual": torch.ones(2, 8)}, TypeError, "norm.residual is torch.float32"),
        ({"residual": torch.ones(8).bfloat16()}, ValueError, r"norm.residual has shape \[8\]"),
        (
            {"weight": torch.ones(8, requires_grad=True)},
            ValueError,
            "norm.weight requires a gradient",
        ),
    ],
)
def test_a_bad_norm_is_named(change, error, message):
    x, norm = random_norm(2, 8, "cpu")
    with pytest.raises(error, match=message):
        ragtile.norm_linear(x, norm._replace(**change), x)
    with pytest.raises(error, match=message):
        ragtile.norm_route(x, norm._replace(**change), x, 1)


def test_an_unknown_option_names_the_function():
    x, norm = random_norm(2, 8, "cpu")
    with pytest.raises(TypeError, match=r"norm_route\(\) got an unexpected keyword .*'score'"):
        ragtile.norm_route(x, norm, x, 1, score="sigmoid")
