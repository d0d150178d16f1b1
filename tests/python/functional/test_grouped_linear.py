import pytest
import ragtile
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from operands import assert_rows_close, assert_rows_equal, offsets
from reference import FLOATS, raw
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

SIZES = [130, 0, 1, 300, 17]


def tensors(sizes, n, k, device, dtype=torch.bfloat16, spare=0):
    """x, weight and the gradient of the output."""
    rows = sum(sizes) + spare
    shapes = ((rows, k), (len(sizes), n, k), (rows, n))
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def products(x, weight, dy, offs, linear=ragtile.grouped_linear, **options):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = linear(x, weight, offs, **options)
    return y.detach(), *torch.autograd.grad(y, (x, weight), dy)


def assert_same_bits(actual, expected):
    assert list(map(raw, actual)) == list(map(raw, expected))


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 300), min_size=1, max_size=4),
    spare=st.integers(0, 20),
    n=st.sampled_from([64, 100, 136, 392]),
    k=st.sampled_from([64, 131, 272, 520]),
    dtype=st.sampled_from(FLOATS),
)
def test_each_product_matches_float64_on_its_operands(device, sizes, spare, n, k, dtype):
    operands = tensors(sizes, n, k, device, dtype, spare)
    actual = products(*operands, offsets(sizes, device))
    for result, expected in zip(actual, reference.linear_products(*operands, sizes), strict=True):
        assert result.dtype == dtype
        assert_rows_close(result, expected)


@pytest.mark.parametrize("max_sms", [1, 4, None])
def test_every_depth_at_every_start_is_exact(device, max_sms):
    sizes = [*range(0, 20), 31, 32, 33, 111, 112, 113, 127, 128, 129, 255, 256, 257, 700]
    x, weight, dy = tensors(sizes, 200, 272, device, torch.float32)
    x, dy = x.sign() * 7, dy.sign() * 3.5  # so that scales are powers of two
    _, _, dweight = products(x, weight, dy, offsets(sizes, device), max_sms=max_sms)
    assert_rows_equal(dweight, torch.stack([dy[s].T @ x[s] for s in reference.spans(sizes)]))


@pytest.mark.parametrize("size", [1, 1e-10])
def test_each_product_is_within_5_percent_of_the_unquantized_one(device, size):
    sizes = [130, 300, 70]
    x, weight, dy = tensors(sizes, 384, 512, device)
    actual = products(x, weight, dy * size, offsets(sizes, device))
    exact = reference.linear_products(x, weight, dy * size, sizes, reference.exact)
    for result, expected in zip(actual, exact, strict=True):
        assert_rows_close(result, expected, 0.05)


def test_a_small_channel_of_the_gradient_keeps_its_precision(device):
    x, weight, dy = tensors([200], 128, 256, device)
    dy[:, 5] *= 1e-12
    _, _, dweight = products(x, weight, dy, offsets([200], device))
    assert_rows_close(dweight[0], dy.double().T @ x.double(), 0.05)


@pytest.mark.parametrize(
    ("sizes", "spare", "n", "k"),
    [
        ([0, 5, 0, 0, 3, 0], 0, 136, 200),
        ([0, 0], 0, 64, 64),
        ([0, 0], 64, 64, 64),
        ([], 5, 64, 64),
        ([3, 0], 0, 0, 8),
        ([3, 0], 0, 8, 0),
    ],
)
def test_empty_groups_get_exactly_zero(device, sizes, spare, n, k):
    operands = tensors(sizes, n, k, device, spare=spare)
    y, dx, dweight = products(*operands, offsets(sizes, device))
    for size, gradient in zip(sizes, dweight, strict=True):
        assert bool(gradient.any()) == (size * n * k > 0)
    assert not y[sum(sizes) :].any()
    assert not dx[sum(sizes) :].any()


def test_nan_in_spare_rows_reaches_nothing(device):
    x, weight, dy = tensors(SIZES, 136, 200, device, spare=40)
    bias = torch.randn(len(SIZES), 136, device=device, requires_grad=True)
    offs = offsets(SIZES, device)

    def results():
        (dbias,) = torch.autograd.grad(ragtile.grouped_linear(x, weight, offs, bias=bias), bias, dy)
        return *products(x, weight, dy, offs, bias=bias), dbias

    clean = results()
    x[-40:], dy[-40:] = torch.nan, torch.nan
    assert_same_bits(results(), clean)


def test_nan_stays_in_its_group(device):
    x, weight, dy = tensors([5, 3, 40], 136, 200, device)
    offs = offsets([5, 3, 40], device)
    _, _, clean = products(x, weight, dy, offs)
    x[5:8], dy[5:8] = torch.nan, torch.inf
    _, _, dweight = products(x, weight, dy, offs)
    assert dweight[1].isnan().all()
    assert raw(dweight[::2]) == raw(clean[::2])


def test_a_group_s_bits_depend_on_nothing_else(device):
    x, weight, dy = tensors(SIZES, 264, 520, device, torch.float32)
    x[:-17, ::3] *= 1e-4  # tiny codes, which the next group's large ones follow in a k block
    first = products(x, weight, dy, offsets(SIZES, device))
    assert_same_bits(products(x, weight, dy, offsets(SIZES, device), max_sms=3), first)
    span = reference.spans(SIZES)[3]
    alone = products(x[span], weight[3:4], dy[span], offsets([300], device))
    assert_same_bits(alone, (first[0][span], first[1][span], first[2][3]))


def test_strided_tensors_give_the_bits_of_contiguous_ones(device):
    x, weight, dy = tensors(SIZES, 136, 200, device)
    offs = offsets(SIZES, device)
    turned = [tensor.mT.contiguous().mT for tensor in (x, weight, dy)]
    spread_offs = offs.repeat_interleave(2)[::2]
    assert_same_bits(products(*turned, spread_offs), products(x, weight, dy, offs))


@pytest.mark.parametrize("dtype", FLOATS)
def test_bias(device, dtype):
    x, weight, dy = tensors(SIZES, 1100, 64, device, spare=3)
    bias = torch.randn(len(SIZES), 1100, device=device, dtype=dtype, requires_grad=True)
    offs = offsets(SIZES, device)
    y = ragtile.grouped_linear(x, weight, offs, bias=bias)
    a, b = ragtile.quantize(x, "fp8_1x128"), ragtile.quantize(weight, "fp8_128x128")
    assert raw(y.detach()) == raw(ragtile.grouped_gemm(a, b, offs, bias=bias.detach()))
    y.backward(dy)
    sums = torch.stack([dy[span].double().sum(0) for span in reference.spans(SIZES)])
    assert_rows_close(bias.grad, sums)


@pytest.mark.parametrize("k", [200, 131])
def test_accumulating_adds_each_gradient_once(device, k):
    x, weight, dy = tensors(SIZES, 141, k, device, torch.float32)
    offs = offsets(SIZES, device)
    _, _, dweight = products(x, weight, dy, offs)
    total = torch.randn_like(weight)
    expected = total + dweight + dweight
    weight.requires_grad_()
    outputs = [ragtile.grouped_linear(x, weight, offs, accumulate_into=total) for _ in range(2)]
    for y in outputs:
        y.backward(dy)
    assert_rows_equal(total, expected)
    assert weight.grad is None


@pytest.mark.gpu
def test_accumulating_is_exact_while_memory_is_saturated():
    sizes = torch.randint(1000, (32,)).tolist()
    x, dy = (torch.randn(sum(sizes), width, device="cuda") for width in (4096, 3072))
    weight, offs = torch.randn(32, 3072, 4096, device="cuda"), offsets(sizes, "cuda")
    _, _, dweight = products(x, weight, dy, offs)
    total, expected = torch.zeros_like(weight), torch.zeros_like(weight)
    for _ in range(50):
        ragtile.grouped_linear(x, weight.requires_grad_(), offs, accumulate_into=total).backward(dy)
        expected += dweight
    assert torch.equal(total, expected)


def test_only_fp8_is_saved(device):
    sizes = [256] * 8
    x, weight, _ = tensors(sizes, 16, 768, device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ragtile.grouped_linear(x, weight.requires_grad_(), offsets(sizes, device))
    assert 0.5 < sum(t.untyped_storage().nbytes() for t in saved) / x.nbytes < 0.57


def test_saved_tensors_may_be_offloaded(device):
    operands = (*tensors([5, 6], 100, 72, device), offsets([5, 6], device))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        offloaded = products(*operands)
    assert_same_bits(offloaded, products(*operands))


def test_autocast_sets_the_output_and_leaves_the_gradients(device):
    x, weight, dy = tensors(SIZES, 64, 64, device, torch.float32)
    offs = offsets(SIZES, device)
    with torch.autocast(device.type, torch.bfloat16):
        results = products(x, weight, dy.bfloat16(), offs)
    y, dx, dweight = products(x, weight, dy.bfloat16().float(), offs)
    assert_same_bits(results, (y.bfloat16(), dx, dweight))


def test_a_parameter_that_asks_for_fp32_gets_an_unrounded_gradient(device):
    x, weight, dy = tensors(SIZES, 64, 64, device)
    offs = offsets(SIZES, device)
    _, _, expected = products(x, weight.float(), dy, offs)
    weight.requires_grad_().grad_dtype = torch.float32
    ragtile.grouped_linear(x, weight, offs).backward(dy)
    assert raw(weight.grad) == raw(expected)


def test_all_three_products_count_as_flops(device):
    with FlopCounterMode(display=False) as counter:
        products(*tensors(SIZES, 48, 64, device), offsets(SIZES, device))
    assert counter.get_total_flops() == 3 * 2 * sum(SIZES) * 48 * 64


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    x, weight, dy = tensors(SIZES, 64, 64, device)
    offs = offsets(SIZES, device)
    expected = products(x, weight, dy, offs)
    inputs = (x.requires_grad_(), weight.requires_grad_(), offs)
    checkpoint(ragtile.grouped_linear, *inputs, use_reentrant=reentrant).backward(dy)
    assert_same_bits((x.grad, weight.grad), expected[1:])


def test_a_second_derivative_is_refused(device):
    x, weight, _ = tensors([8], 16, 16, device)
    y = ragtile.grouped_linear(x.requires_grad_(), weight, offsets([8], device))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_whole_graph_with_dynamic_rows_equals_eager(device):
    torch.compiler.reset()
    compiled = torch.compile(ragtile.grouped_linear, fullgraph=True, dynamic=True)
    for rows in (8, 0, 1, 129):
        sizes = [rows // 2, rows - rows // 2]
        operands = (*tensors(sizes, 136, 200, device), offsets(sizes, device))
        assert_same_bits(products(*operands, compiled), products(*operands))


def test_accumulating_compiles(device):
    x, weight, dy = tensors(SIZES, 64, 64, device, torch.float32)
    offs, total = offsets(SIZES, device), torch.zeros_like(weight)
    compiled = torch.compile(ragtile.grouped_linear, fullgraph=True)
    for _ in range(2):
        compiled(x, weight.requires_grad_(), offs, accumulate_into=total).backward(dy)
    assert_rows_equal(total, 2 * products(x, weight, dy, offs)[2])


@pytest.mark.gpu
def test_a_graph_replays_with_other_groups():
    operands, offs = tensors([64] * 4, 136, 200, "cuda"), offsets([64] * 4, "cuda")
    products(*operands, offs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = products(*operands, offs)
    for sizes in ([0, 255, 0, 1], [1, 0, 0, 0]):
        offs.copy_(offsets(sizes, "cuda"))
        graph.replay()
        assert_same_bits(captured, products(*operands, offs))


@pytest.mark.parametrize("ends", [[-1, 5, 9], [7, 3, 9], [2, 5, 301], [2**31 - 1, -(2**31), 0]])
def test_bad_offsets_are_loud(device, ends):
    operands = tensors([100] * 3, 136, 200, device)
    offs = torch.tensor(ends, dtype=torch.int32, device=device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"offs\[\d\] is"):
            products(*operands, offs)
    else:
        assert all(result.isnan().all() for result in products(*operands, offs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(4, 9)}, ValueError, r"x has shape \[4, 9\]; it must be \[M, K = 8\]"),
        ({"x": torch.ones(4, 8).double()}, TypeError, "x is torch.float64"),
        ({"x": torch.ones(4, 8, device="meta")}, ValueError, "x is on meta"),
        ({"weight": torch.ones(6, 8)}, ValueError, r"weight has shape \[6, 8\]"),
        ({"offs": torch.tensor([2, 4])}, TypeError, "offs is torch.int64"),
        ({"offs": offsets([4], "cpu")}, ValueError, r"offs has shape \[1\]; it must be \[G = 2\]"),
        ({"bias": torch.ones(6)}, ValueError, r"bias has shape \[6\]"),
        ({"accumulate_into": torch.ones(2, 6, 8).half()}, TypeError, "accumulate_into is"),
        ({"accumulate_into": torch.ones(2, 8, 6).mT}, ValueError, "must be contiguous"),
        ({"max_sms": 0}, ValueError, "max_sms is 0"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    good = {"x": torch.ones(4, 8), "weight": torch.ones(2, 6, 8), "offs": offsets([2, 2], "cpu")}
    with pytest.raises(error, match=message):
        ragtile.grouped_linear(**good | change)


def test_accumulating_is_seen_by_autograd(device):
    x, total = torch.ones(5, 8, device=device), torch.zeros(2, 6, 8, device=device)
    weight = torch.ones_like(total, requires_grad=True)
    loss = (weight * total).sum()
    y = ragtile.grouped_linear(x, weight, offsets([2, 3], device), accumulate_into=total)
    y.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_the_accumulator_must_not_overlap_an_input(device, name):
    total = torch.zeros(2, 6, 8, device=device)
    views = {"x": total[1, :5], "weight": total, "bias": total[:, :, 0]}
    tensors = {key: view if key == name else view.clone() for key, view in views.items()}
    with pytest.raises(ValueError, match=f"accumulate_into overlaps {name}"):
        ragtile.grouped_linear(**tensors, offs=offsets([2, 3], device), accumulate_into=total)
