"""The manual agrees with the product. Longer recipes are run beside their subject's tests."""

import re

import pytest
import ragtile
import torch
from manual import DOCS, recipe, run_recipe
from reference import raw

ROOT = DOCS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    paths = re.findall(r"[` ]((?:examples|include|python|scripts|src|tests)/[\w./-]+)", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_reference_has_every_public_name():
    code = " ".join(re.findall(r"```.*?```|`.*?`", (DOCS / "python.md").read_text(), re.DOTALL))
    assert {*ragtile.__all__, *ragtile.nn.__all__} <= set(re.findall(r"\w+", code))


def test_the_c_page_has_the_header_s_structs_and_the_example():
    header = (ROOT / "include/ragtile/ragtile.h").read_text()
    for name in ("ragtile_tensor", "ragtile_quantized"):
        assert recipe("c-interface.md", f"struct {name}") in header
    assert recipe("c-interface.md", "main(") == (ROOT / "examples/cpp/expert_layer.c").read_text()


def error(actual, expected):
    return (actual.float() - expected).norm() / expected.norm()


def test_the_first_recipe():
    names = run_recipe("../README.md", "grouped_gemm")
    x, w = names["x"], names["w"]
    assert error(names["y"][300:317], x[300:317] @ w[1].T) < 0.05
    assert error(w.grad[1, 0], x[300:317].sum(0)) < 0.05


def test_per_channel_fp8():
    weight = torch.randn(8, 256)
    q = run_recipe("python.md", "amax", weight=weight, torch=torch, ragtile=ragtile)["q"]
    assert q.scales.shape == (8, 1)
    assert error(ragtile.dequantize(q), weight) < 0.04


def test_a_routed_layer():
    hidden, gate_up, down = torch.randn(5, 64), torch.randn(8, 64, 64), torch.randn(8, 64, 32)
    router = torch.nn.Linear(64, 8)
    tensors = {"hidden": hidden, "gate_up": gate_up, "down": down}
    y = run_recipe("python.md", "router(", router=router, ragtile=ragtile, **tensors)["y"]
    gate, up = (hidden @ gate_up.mT).chunk(2, -1)
    each = torch.nn.functional.silu(gate) * up @ down.mT
    assert error(y, (router(hidden).softmax(-1).T[..., None] * each).sum(0)) < 0.1


def test_experts_in_a_cache():
    gate_up, down = (ragtile.quantize(torch.randn(8, 64, k), "nvfp4") for k in (64, 32))
    hidden, (weights, ids) = torch.randn(5, 64), torch.rand(5, 8).topk(2)
    tensors = {"hidden": hidden, "gate_up": gate_up, "down": down, "ids": ids, "weights": weights}
    names = run_recipe("python.md", "cache.add(", ragtile=ragtile, **tensors)
    assert torch.equal(names["y"], ragtile.moe(hidden, gate_up, down, ids, weights))
    assert names["cache"].stats().misses == len(ids.unique())


def test_a_layer_with_its_norm():
    shapes = {"x": (5, 64), "residual": (5, 64), "gain": (64,), "gate": (2, 64)}
    shapes |= {"gate_up": (2, 64, 64), "down": (2, 64, 32)}
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    y = run_recipe("python.md", "ragtile.norm_route(", ragtile=ragtile, **tensors)["y"]
    x, residual, gain, router, gate_up, down = (tensor.float() for tensor in tensors.values())
    rows = torch.nn.functional.rms_norm(x + residual, (64,), gain, 1e-6)
    gate, up = (rows @ gate_up.mT).chunk(2, -1)
    each = torch.nn.functional.silu(gate) * up @ down.mT
    assert (
        error(y, x + residual + ((rows @ router.T).softmax(-1).T[..., None] * each).sum(0)) < 0.05
    )


def test_a_cached_module_of_one_s_own():
    layer = run_recipe("training.md", "class Experts", torch=torch, ragtile=ragtile)["Experts"]
    layer, hidden, (weights, ids) = layer(4, 64, 32), torch.randn(5, 64), torch.rand(5, 4).topk(2)
    layer.down.data.mul_(2)
    expected = ragtile.moe(hidden, layer.gate_up, layer.down, ids, weights)
    assert raw(layer(hidden, ids, weights).detach()) == raw(expected.detach())
