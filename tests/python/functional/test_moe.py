import pytest
import ragtile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import (
    ACTIVATIONS,
    TOKEN_TENSORS,
    exact_moe,
    only_tokens,
    quantized,
    random_layer,
    with_gradients,
)
from operands import assert_rows_close
from ragtile._ops.rows import sort
from reference import FLOATS, raw
from rounded_layer import TOLERANCE, checked_activations, rounded_moe

GATINGS = [
    {},
    {"activation": "gelu"},
    {"activation": "gelu_tanh", "clamp": 1.5},
    {"activation": "quick_gelu", "clamp": 2, "up_offset": 1, "interleaved": True},
]


@settings(max_examples=30)
@given(
    tokens=st.integers(0, 200),
    experts=st.integers(3, 6),
    top_k=st.integers(1, 3),
    h=st.sampled_from([128, 200, 259]),
    i=st.sampled_from([128, 256, 384, 192, 201]),
    dtype=st.sampled_from(FLOATS),
    biases=st.booleans(),
    gating=st.sampled_from(GATINGS),
)
def test_matches_the_reference_and_training_has_its_bits(
    device, tokens, experts, top_k, h, i, dtype, biases, gating
):
    layer = random_layer(tokens, experts, top_k, h, i, device, dtype, biases)
    result = ragtile.moe(**quantized(layer), **gating)
    assert result.dtype == dtype
    assert_rows_close(result, rounded_moe(**layer, **gating), TOLERANCE)
    assert raw(ragtile.moe(**layer, **gating)) == raw(result)
    layer["hidden"].requires_grad_()
    assert raw(ragtile.moe(**layer, **gating).detach()) == raw(result)


def test_each_token_of_a_wide_layer_is_within_7_percent_of_float64(device):
    layer = quantized(random_layer(300, 4, 2, 512, 768, device))
    assert_rows_close(ragtile.moe(**layer), rounded_moe(**layer), TOLERANCE)
    assert_rows_close(ragtile.moe(**layer), exact_moe(**layer), 0.07)


@pytest.mark.parametrize(("h", "i"), [(1, 1), (3, 128), (130, 2)])
def test_the_smallest_shapes(device, h, i):
    layer = quantized(random_layer(50, 3, 2, h, i, device, biases=True))
    assert_rows_close(ragtile.moe(**layer).flatten(), rounded_moe(**layer).flatten(), TOLERANCE)


@settings(max_examples=25)
@given(
    tokens=st.integers(0, 1500),
    top_k=st.integers(0, 9),
    experts=st.sampled_from([1, 7, 140, 300]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    strided=st.booleans(),
)
def test_the_sort_is_stable(device, tokens, top_k, experts, dtype, strided):
    ids = torch.randint(-1, experts + 1, (tokens, top_k + strided), dtype=dtype, device=device)
    ids = ids[:, :top_k]
    ends, slot_rows = sort(ids, experts)
    live = (ids >= 0) & (ids < experts)
    assert torch.equal(ends, ids[live].bincount(minlength=experts).cumsum(0).int())
    assert torch.equal(slot_rows[live], ids[live].argsort(stable=True).argsort().int())
    assert (slot_rows[~live] == -1).all()


def test_many_experts(device):
    layer = random_layer(40, 4100, 2, 16, 8, device)
    layer["topk_ids"][0, 0] = 4099
    assert_rows_close(ragtile.moe(**layer).flatten(), rounded_moe(**layer).flatten(), TOLERANCE)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("options", [{}, {"clamp": 3, "up_offset": 1, "interleaved": True}])
def test_activations_of_extreme_values(device, activation, options):
    both = 3 * torch.randn(9, 2 * 77, device=device).bfloat16()
    both[0, :6] = torch.tensor([0, 100, -100, 1e4, -1e4, 0])
    assert checked_activations(both, options | {"activation": activation}).isfinite().all()


@pytest.mark.parametrize("i", [128, 64])
def test_the_clamp_limits_both_halves(device, i):
    gate_up = torch.tensor([20.0, -20.0], device=device).repeat_interleave(i).view(1, -1, 1)
    ids, ones = torch.zeros(1, 1, dtype=torch.int32, device=device), gate_up.new_ones(1, 1)
    result = ragtile.moe(ones, gate_up, gate_up.new_ones(1, 1, i) / i, ids, ones, clamp=10)
    assert result.item() == pytest.approx(-100, rel=0.01)


def test_ids_out_of_range_add_nothing(device):
    layer = random_layer(20, 4, 2, 128, 128, device, biases=True)
    dy = torch.randn_like(layer["hidden"])
    expected = with_gradients(ragtile.moe, layer, dy)
    bad_ids = torch.tensor([-1, 4, 2**32], device=device).expand(20, 3)
    layer["topk_ids"] = torch.cat([bad_ids, layer["topk_ids"]], 1)
    layer["topk_weights"] = torch.cat([bad_ids * torch.nan, layer["topk_weights"]], 1)
    assert raw(ragtile.moe(**quantized(layer))) == raw(expected["result"])
    expected["topk_weights"] = torch.nn.functional.pad(expected["topk_weights"], (3, 0))
    for name, tensor in with_gradients(ragtile.moe, layer, dy).items():
        assert raw(tensor) == raw(expected[name]), name


@pytest.mark.parametrize("top_k", [0, 2])
def test_a_token_with_no_expert_gets_zeros(device, top_k):
    layer = random_layer(5, 4, top_k, 128, 128, device, biases=True)
    layer["topk_ids"].fill_(-1)
    assert not ragtile.moe(**layer).any()
    assert not any(t.any() for t in with_gradients(ragtile.moe, layer, layer["hidden"]).values())


def test_a_repeated_expert_counts_once_for_each_slot(device):
    layer = quantized(random_layer(150, 3, 1, 128, 128, device))
    layer["topk_ids"].fill_(2)
    layer["topk_weights"].fill_(1)
    repeated = layer | {name: layer[name].expand(-1, 4) for name in TOKEN_TENSORS[1:]}
    assert torch.equal(ragtile.moe(**repeated), 4 * ragtile.moe(**layer))


@pytest.mark.parametrize("i", [128, 72])
def test_a_token_of_nan_harms_no_other(device, i):
    layer = quantized(random_layer(20, 3, 2, 128, i, device))
    clean = ragtile.moe(**layer, clamp=1)
    layer["hidden"][0] = torch.nan
    result = ragtile.moe(**layer, clamp=1)
    assert result[0].isnan().all()
    assert raw(result[1:]) == raw(clean[1:])


def test_strides_leading_dimensions_and_foreign_weights(device):
    layer = quantized(random_layer(12, 4, 2, 136, 72, device))
    expected = ragtile.moe(**layer)
    for name in TOKEN_TENSORS:
        layer[name] = layer[name].T.contiguous().T.unflatten(0, (3, 4))
    layer["topk_ids"], layer["topk_weights"] = (
        layer["topk_ids"].int(),
        layer["topk_weights"].double(),
    )
    down = layer["down"]
    layer["down"] = ragtile.Quantized(down.data.contiguous(), down.scales, down.format)
    result = ragtile.moe(**layer)
    assert (result.shape, raw(result)) == ((3, 4, 136), raw(expected))


@pytest.mark.parametrize("training", [False, True])
def test_cached_weights_give_the_same_bits_and_follow_a_write(device, training):
    layer = random_layer(30, 3, 2, 128, 128, device)
    stored = layer["down"].mT.contiguous().requires_grad_(training)
    caches = {
        "gate_up": ragtile.WeightCache(layer["gate_up"]),
        "down": ragtile.WeightCache(stored, transposed=True),
    }
    result = ragtile.moe(**layer | caches)
    assert raw(result.detach()) == raw(ragtile.moe(**layer))
    if training:
        result.backward(layer["hidden"])
        assert raw(stored.grad.mT) == raw(
            with_gradients(ragtile.moe, layer, layer["hidden"])["down"]
        )
    for weight in (layer["gate_up"], layer["down"], stored.mT):
        weight.data[1, 3, 77] += 1
    assert raw(ragtile.moe(**layer | caches).detach()) == raw(ragtile.moe(**layer))


def test_no_quantized_tokens_give_an_empty_result_whatever_their_strides(device):
    layer = quantized(random_layer(0, 3, 2, 128, 128, device))
    codes = torch.empty(0, 256, dtype=torch.float8_e4m3fn, device=device)[:, ::2]
    hidden = ragtile.Quantized(codes, torch.empty(0, 1, device=device), "fp8_1x128")
    assert ragtile.moe(**layer | {"hidden": hidden}).shape == (0, 128)
    counts, scales = torch.zeros(3, dtype=torch.int32, device=device), hidden.scales.expand(3, 0, 1)
    rows = ragtile.Quantized(codes.expand(3, 0, 128), scales, "fp8_1x128")
    assert ragtile.masked_moe(rows, layer["gate_up"], layer["down"], counts).shape == (3, 0, 128)


def test_compiles_whole_with_dynamic_tokens(device):
    torch.compiler.reset()
    layer = random_layer(129, 3, 2, 128, 128, device, biases=True)
    compiled = torch.compile(ragtile.moe, fullgraph=True, dynamic=True)
    for tokens in (8, 0, 1, 129):
        batch = quantized(only_tokens(layer, slice(tokens)))
        assert raw(compiled(**batch, clamp=2.0)) == raw(ragtile.moe(**batch, clamp=2.0))
    ours, eager = (with_gradients(f, layer, layer["hidden"]) for f in (compiled, ragtile.moe))
    assert list(map(raw, ours.values())) == list(map(raw, eager.values()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hidden": torch.ones(5, 9)}, ValueError, r"hidden has shape \[5, 9\].*H = 16"),
        ({"hidden": torch.ones(16)}, ValueError, r"hidden has shape \[16\]"),
        ({"gate_up": torch.ones(3, 16, 16)}, TypeError, "only one of gate_up and down"),
        ({"gate_up": ragtile.quantize(torch.ones(3, 15, 16), "fp8_128x128")}, ValueError, "2I"),
        ({"down": ragtile.quantize(torch.ones(3, 8, 16), "fp8_128x128")}, ValueError, "I = 8"),
        ({"topk_ids": torch.ones(5, 2)}, TypeError, "topk_ids is torch.float32"),
        ({"topk_ids": torch.ones(4, 2).int()}, ValueError, r"topk_ids has shape \[4, 2\]"),
        ({"topk_weights": torch.ones(5, 3)}, ValueError, "k = 2"),
        ({"topk_weights": torch.ones(5, 2, device="meta")}, ValueError, "topk_weights is on meta"),
        ({"down_bias": torch.ones(16)}, ValueError, r"down_bias has shape \[16\]"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"clamp": 0}, ValueError, "clamp is 0"),
        ({"up_offset": float("nan")}, ValueError, "up_offset is nan"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        ragtile.moe(**quantized(random_layer(5, 3, 2, 16, 8, "cpu")) | change)
