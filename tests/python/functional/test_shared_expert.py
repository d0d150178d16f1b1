"""`moe(..., shared=...)`."""

import pytest
import ragtile
import torch
from layers import exact_moe, only_tokens, quantized, random_layer, ungated
from operands import assert_rows_close
from reference import raw

# The formats of the routed experts and of the shared one.
PAIRS = [
    *((name, name) for name in ("fp8_128x128", "nvfp4", "int4_g64", "bfloat16")),
    ("int4_g32", "bfloat16"),
    ("bfloat16", "fp8_128x128"),
    ("mxfp4", "fp8_128x128"),
    ("fp8_128x128", "nvfp4"),
]


def in_format(layer, format):
    return (
        layer | {"activation_format": format} if format == "bfloat16" else quantized(layer, format)
    )


def routed_and_shared(tokens, device, formats=(None, None), i=128, gated=True, experts=32):
    """The shared expert is a layer of its own too, whose routing weights are its gates."""
    routed = random_layer(tokens, experts, 3, 256, 128, device)
    shared = random_layer(tokens, 1, 1, 256, i, device) | {"hidden": routed["hidden"]}
    layers = [each if gated else ungated(each) | {"gated": False} for each in (routed, shared)]
    return [in_format(each, f) if f else each for each, f in zip(layers, formats, strict=True)]


def together(routed, shared, **options):
    pair = shared["gate_up"][0], shared["down"][0]
    return ragtile.moe(
        **routed, shared=pair, **{"shared_weights": shared["topk_weights"]} | options
    )


@pytest.mark.parametrize("formats", PAIRS, ids=" ".join)
@pytest.mark.parametrize(("i", "gated"), [(128, True), (328, True), (64, False)])
def test_it_adds_that_expert_whatever_the_batch(device, formats, i, gated):
    routed, shared = routed_and_shared(200, device, formats, i, gated)
    routed["topk_ids"][3] = -1
    out = torch.empty(200, 256, device=device)
    result = together(routed, shared, out=out)
    apart = [ragtile.moe(**each, out=torch.empty_like(out)) for each in (routed, shared)]
    torch.testing.assert_close(result, apart[0] + apart[1], rtol=1e-6, atol=1e-6)
    for tokens in (1, 4, 9, 17, 70):
        few = together(*(only_tokens(each, slice(tokens)) for each in (routed, shared)))
        assert raw(few) == raw(result[:tokens].bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 100])
def test_it_shares_the_blocks_of_a_full_gpu(tokens):
    routed = quantized(random_layer(tokens, 128, 8, 2048, 768, "cuda"))
    shared = quantized(random_layer(tokens, 1, 1, 2048, 1536, "cuda")) | {
        "hidden": routed["hidden"]
    }
    assert_rows_close(together(routed, shared), exact_moe(**routed) + exact_moe(**shared), 0.08)


def test_other_forms_of_a_call_agree(device):
    routed, shared = routed_and_shared(6, device, ("fp8_128x128",) * 2)
    expected = raw(together(routed, shared | {"topk_weights": torch.ones(6, device=device)}))
    assert raw(together(routed, shared, shared_weights=None)) == expected
    rows = {"hidden": ragtile.quantize(routed["hidden"], "fp8_1x128")}
    assert raw(together(routed | rows, shared, shared_weights=None)) == expected
    compiled = torch.compile(ragtile.moe, fullgraph=True, backend="aot_eager")
    pair = shared["gate_up"][0], shared["down"][0]
    assert raw(compiled(**routed, shared=pair)) == expected
    module = ragtile.nn.Experts(routed.pop("gate_up"), routed.pop("down"))
    assert raw(module(**routed, shared=pair)) == expected


def test_rows_that_are_one_row_repeated(device):
    routed, shared = routed_and_shared(300, device, ("nvfp4",) * 2)
    row = routed["hidden"][:1]
    results = [
        together(routed | {"hidden": f(row)}, shared)
        for f in (lambda t: t.expand(300, -1), lambda t: t.repeat(300, 1))
    ]
    assert raw(results[0]) == raw(results[1])
    stacks, counts = (routed["gate_up"], routed["down"]), routed["topk_ids"].new_full([32], 5).int()
    rows = row.expand(32, 5, -1)
    assert raw(ragtile.masked_moe(rows, *stacks, counts)) == raw(
        ragtile.masked_moe(rows.contiguous(), *stacks, counts)
    )


def test_it_trains(device):
    routed, shared = routed_and_shared(64, device, experts=4)
    with torch.no_grad():
        expected = together(routed, shared)
    leaves = [routed["hidden"], *(shared[key] for key in ("gate_up", "down", "topk_weights"))]
    for leaf in leaves:
        leaf.requires_grad_()
    result, dy = together(routed, shared), torch.randn(64, 256, device=device)
    assert_rows_close(result.detach(), expected.double(), 0.002)
    exact = torch.autograd.grad(exact_moe(**routed) + exact_moe(**shared), leaves, dy.double())
    for ours, theirs in zip(torch.autograd.grad(result, leaves, dy.bfloat16()), exact, strict=True):
        assert (ours - theirs).norm() < 0.09 * theirs.norm()


def test_bad_arguments_are_named():
    routed, shared = routed_and_shared(2, "cpu", ("nvfp4", None))
    gate_up, down = shared["gate_up"][0], shared["down"][0]
    for options, error, message in (
        ({"shared": gate_up}, TypeError, r"it must be \(gate_up, down\)"),
        ({"shared": (gate_up, down[:, :64])}, ValueError, r"shared down has shape \[256, 64\]"),
        ({"shared": (gate_up[None], down)}, ValueError, "shared gate_up .* it must be a matrix"),
        ({"shared": (gate_up.float(), down)}, TypeError, "shared gate_up is torch.float32"),
        (
            {"shared_weights": torch.ones(2)},
            ValueError,
            "shared_weights is given, but shared is not",
        ),
        (
            {"shared": (gate_up, down), "shared_weights": torch.ones(3)},
            ValueError,
            "for each token",
        ),
        ({"shared": (gate_up, down.clone().requires_grad_())}, ValueError, "inference only"),
    ):
        with pytest.raises(error, match=message):
            ragtile.moe(**routed, **options)


def test_a_call_with_gradients_names_the_shared_expert():
    routed, shared = routed_and_shared(2, "cpu", ("nvfp4", None))
    gates = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="shared_weights requires a gradient"):
        together(routed, shared, shared_weights=gates)
    routed["hidden"].requires_grad_()
    with pytest.raises(ValueError, match="the shared expert's input requires a gradient"):
        together(routed, shared)
    narrow = quantized(shared | {"down": shared["down"][:, :64]})
    with pytest.raises(ValueError, match=r"shared down has shape \[64, 128\]"):
        together(routed, narrow)
    with pytest.raises(TypeError, match="hidden is of type list"):
        together(routed | {"hidden": []}, shared)


def test_it_trains_on_the_activations_that_its_format_takes(device):
    routed, shared = routed_and_shared(8, device, ("int4_g32", "fp8_128x128"), experts=4)
    routed["hidden"].requires_grad_()
    result = together(routed, shared, activation_format="bfloat16")
    assert raw(result.detach()) == raw(together(routed, shared).detach())
