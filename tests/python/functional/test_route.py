"""`route`, against its definition in float64."""

import math

import pytest
import ragtile
import torch
from reference import raw

DEEPSEEK = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
# The experts, H, top k, which biases there are, and the options.
ROUTERS = {
    "qwen": (128, 2048, 8, [], {}),
    "qwen without renormalizing": (60, 264, 4, [], {"renormalize": False}),
    "qwen-next": (512, 256, 10, [], {}),
    "mixtral": (8, 4096, 2, [], {}),
    "gpt-oss": (32, 2880, 4, ["bias"], {}),
    "deepseek": (256, 7168, 8, ["choice_bias"], DEEPSEEK),
    "glm": (160, 328, 8, ["choice_bias"], {"scoring": "sigmoid"}),
    "kimi": (384, 136, 8, ["choice_bias"], {"scoring": "sigmoid", "scale": 2.827}),
    "largest": (1024, 61, 40, ["bias", "choice_bias"], {"groups": 32, "top_groups": 3}),
    "groups of one": (5, 7, 2, [], {"groups": 5, "top_groups": 3}),
    "one gate": (1, 64, 1, [], {"scoring": "sigmoid", "renormalize": False}),
}
each_router = pytest.mark.parametrize("name", ROUTERS)


def random_router(name, tokens, device, dtypes=(torch.bfloat16, torch.bfloat16)):
    experts, h, top_k, biases, options = ROUTERS[name]
    hidden = torch.randn(tokens, h, device=device).to(dtypes[0])
    weight = (torch.randn(experts, h, device=device) / h**0.5).to(dtypes[1])
    size = 0.1 if options.get("scoring") == "sigmoid" else 1 / experts
    tensors = {key: torch.randn(experts, device=device) * size for key in biases}
    return {"hidden": hidden, "weight": weight, "top_k": top_k, **tensors, **options}


def exact_route(hidden, weight, top_k, ids=None, **options):
    """The weights, the ids, and how close each token's choice was."""
    logits = hidden.double() @ weight.double().T + options.get("bias", 0)
    scores = logits.sigmoid() if options.get("scoring") == "sigmoid" else logits.softmax(-1)
    steered, gaps = scores.detach() + options.get("choice_bias", 0), []

    def best(values, count):
        ranked = values.sort(descending=True, stable=True)
        gaps.append(-ranked.values[:, : count + 1].diff() / scores.detach().amax(-1, True))
        return ranked.indices[:, :count]

    groups = steered.unflatten(-1, (options.get("groups", 1), -1))
    sums = groups.topk(min(2, groups.shape[-1])).values.sum(-1)
    closed = torch.full_like(sums, -torch.inf).scatter(
        1, best(sums, options.get("top_groups", 1)), 0
    )
    chosen = best((groups + closed[..., None]).flatten(1), top_k)
    weights = scores.gather(1, chosen if ids is None else ids.long())
    if options.get("renormalize", True):
        weights = weights / weights.sum(-1, True)
    least_gap = torch.cat([*gaps, torch.ones_like(weights)], 1).amin(1)
    return weights * options.get("scale", 1), chosen, least_gap


def assert_follows_definition(router, weights, ids):
    exact_weights, exact_ids, gaps = exact_route(**router, ids=ids)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    is_clear = gaps > 3e-5
    assert is_clear.float().mean() > 0.5
    assert torch.equal(ids[is_clear].long(), exact_ids[is_clear])
    torch.testing.assert_close(weights.double(), exact_weights, rtol=1e-4, atol=0)


@each_router
def test_a_token_gets_its_experts_whatever_its_batch(device, name):
    router = random_router(name, 300 if device.type == "cpu" else 9000, device)
    weights, ids = ragtile.route(**router)
    assert_follows_definition(router, weights, ids)
    for tokens in (0, 1, 7, 8, 13, 17, 100, 290, 1500):
        few = ragtile.route(**router | {"hidden": router["hidden"][:tokens]})
        assert [*map(raw, few)] == [raw(weights[:tokens]), raw(ids[:tokens])]


@pytest.mark.parametrize(
    "dtypes",
    [(torch.bfloat16, torch.float32), (torch.float16,) * 2, (torch.float32, torch.bfloat16)],
)
def test_wider_operands_are_not_rounded_to_bfloat16(device, dtypes):
    router = random_router("glm", 200, device, dtypes)
    assert_follows_definition(router, *ragtile.route(**router))


def test_any_layout_gives_the_same_bits(device):
    router = random_router("glm", 12, device)
    expected = ragtile.route(**router)
    turned = {key: router[key].T.contiguous().T for key in ("hidden", "weight")}
    assert [*map(raw, ragtile.route(**router | turned))] == [*map(raw, expected)]
    stacked = ragtile.route(**router | {"hidden": router["hidden"].view(3, 4, -1)})
    assert [*map(raw, stacked)] == [*map(raw, expected)]
    assert stacked[0].shape == stacked[1].shape == (3, 4, 8)


@pytest.mark.parametrize("options", [{}, DEEPSEEK])
def test_ties_go_to_the_lower_id(device, options):
    hidden, weight = torch.ones(2, 8, device=device), torch.zeros(128, 8, device=device)
    weight[[100, 37]] = 1
    _, ids = ragtile.route(hidden.bfloat16(), weight.bfloat16(), 5, **options)
    assert ids.tolist() == [[37, 100, 0, 1, 2]] * 2


@pytest.mark.parametrize(("experts", "top_k"), [(4, 4), (40, 3), (200, 8), (64, 64)])
def test_ties_anywhere_give_the_order_of_a_stable_sort(device, experts, top_k):
    logits = torch.randint(-experts, experts, (50, experts)).clamp(-100, 100).bfloat16()
    _, ids = ragtile.route(logits.to(device), torch.eye(experts).bfloat16().to(device), top_k)
    assert ids.tolist() == logits.argsort(descending=True, stable=True)[:, :top_k].tolist()


@each_router
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_token_that_is_not_finite_gets_safe_ids_and_harms_no_other(device, name, value):
    router = random_router(name, 3, device)
    expected = ragtile.route(**router)
    router["hidden"][1, 0] = value
    weights, ids = ragtile.route(**router)
    assert len({*ids[1].tolist()} & {*range(len(router["weight"]))}) == router["top_k"]
    assert weights[1].isnan().all() or math.isinf(value)
    assert [raw(weights[::2]), raw(ids[::2])] == [raw(each[::2]) for each in expected]


@pytest.mark.parametrize("name", ["gpt-oss", "glm", "qwen without renormalizing"])
def test_the_weights_are_differentiable_and_keep_their_bits(device, name):
    router = random_router(name, 20, device, (torch.float32, torch.float32))
    expected = ragtile.route(**router)
    leaves = [router[key].requires_grad_() for key in ("hidden", "weight", "bias") if key in router]
    weights, ids = ragtile.route(**router)
    assert raw(weights.detach()) == raw(expected[0])
    dy = torch.randn_like(weights)
    exact = torch.autograd.grad(exact_route(**router, ids=ids)[0], leaves, dy.double())
    torch.testing.assert_close(
        torch.autograd.grad(weights, leaves, dy), exact, rtol=1e-3, atol=1e-5
    )


def test_it_compiles(device):
    router = random_router("deepseek", 5, device)
    compiled = torch.compile(ragtile.route, fullgraph=True, backend="aot_eager")
    assert [*map(raw, compiled(**router))] == [*map(raw, ragtile.route(**router))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 161}, "top_k is 161; it must be from 1 to 160"),
        ({"top_k": 41, "groups": 4}, "top_k is 41; it must be from 1 to 40"),
        ({"groups": 7}, "groups is 7; it must divide the 160 experts"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"scale": 0}, "scale is 0"),
        ({"scale": torch.nan}, "scale is nan"),
        ({"bias": torch.zeros(3)}, r"bias has shape \[3\]; it must be \[E = 160\]"),
        ({"hidden": torch.zeros(2, 3)}, r"hidden has shape \[2, 3\]; it must be \[T, H = 328\]"),
        ({"weight": torch.zeros(1025, 328)}, "from 1 to 1024 experts"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        ragtile.route(**random_router("glm", 2, "cpu") | change)
