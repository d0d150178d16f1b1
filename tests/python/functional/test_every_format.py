"""Each row of the table of formats, through each function and module that takes a weight."""

import copy
import io

import numpy as np
import pytest
import ragtile
import reference
import torch
from layers import exact_moe, random_layer
from operands import assert_rows_close, assert_rows_equal, offsets
from ragtile._tensor.formats import FORMATS, GEMM_PAIRS
from reference import raw
from torch.utils import _pytree as pytree

each_pair = pytest.mark.parametrize(
    ("rows_as", "format"), [p for p in GEMM_PAIRS if p[1] in FORMATS]
)
each_format = pytest.mark.parametrize("format", FORMATS)


def random_weight(format, shape, device):
    """A weight of random codes and scales, and its values from the format's definition."""
    spec, (*_, n, k) = FORMATS[format], shape
    if spec.per_byte == 1:
        data = torch.randn(shape).to(spec.data_dtype)
        elements = data.double()
    else:
        codes = np.random.default_rng(0).integers(0, 16, shape, dtype=np.uint8)
        data = torch.from_numpy(reference.pack(codes.reshape(-1, k), "low_first"))
        data = data.view(*shape[:-1], -1)
        is_integer = format.startswith("int")
        elements = codes - 8.0 if is_integer else reference.decode(codes, reference.E2M1)
        elements = torch.from_numpy(elements).double()
    shift = 6 if spec.has_global_scale else 0
    exponents = torch.randint(-6, -3, spec.scale_shape(shape, False)) + shift
    scales = (2.0**exponents).to(spec.scale_dtype)
    each = scales.double().repeat_interleave(spec.block_rows, -2)
    values = elements * each.repeat_interleave(spec.block_columns, -1)[..., :n, :k]
    global_scale = (
        2.0 ** (torch.randint(-1, 2, shape[:-2]) - shift) if spec.has_global_scale else None
    )
    if global_scale is not None:
        values = values * global_scale[..., None, None]
    weight = ragtile.Quantized(data, scales, format, global_scale=global_scale, shape=shape)
    return weight.to(device), values


def small_integers(*shape, device):
    """Rows that every format of activations holds exactly, since each block has a 7."""
    rows = torch.randint(-4, 5, shape).index_fill(-1, torch.arange(0, shape[-1], 128), 7)
    return rows.to(device, torch.bfloat16)


def option(rows_as):
    return {} if rows_as == "bfloat16" else {"activation_format": rows_as}


@each_format
def test_a_weight_decodes_to_its_definition(device, format):
    weight, values = random_weight(format, (2, 130, 161), device)
    assert_rows_equal(ragtile.dequantize(weight, torch.float32), values)


@each_pair
@pytest.mark.parametrize("sizes", [[1, 0, 5], [70, 200, 3]])
@pytest.mark.parametrize(("n", "k"), [(256, 512), (131, 161)])
def test_a_grouped_product(device, rows_as, format, sizes, n, k):
    weight, values = random_weight(format, (3, n, k), device)
    x = small_integers(sum(sizes), k, device=device)
    rows = x if rows_as == "bfloat16" else ragtile.quantize(x, rows_as)
    result = ragtile.grouped_gemm(rows, weight, offsets(sizes, device), out_dtype=torch.float32)
    spans = enumerate(reference.spans(sizes))
    assert_rows_close(result, torch.cat([x[s].cpu().double() @ values[g].T for g, s in spans]))


@each_pair
@pytest.mark.parametrize("k", [256, 161])
def test_a_linear_module_and_its_gradient(device, rows_as, format, k):
    weight, values = random_weight(format, (136, k), device)
    layer = ragtile.nn.QuantizedLinear(weight, **option(rows_as)).half().float()
    x = small_integers(5, k, device=device).float().requires_grad_()
    result = layer(x)
    assert_rows_close(result, x.detach().cpu().double() @ values.T)
    assert raw(result) == raw(ragtile.linear(x, weight, **option(rows_as)))
    result.sum().backward()
    assert (x.grad.cpu() - values.sum(0)).norm() < 0.06 * x.grad.norm()


@each_pair
@pytest.mark.parametrize("tokens", [2, 150])
def test_an_expert_layer(device, rows_as, format, tokens):
    layer = random_layer(tokens, 4, 2, 256, 128, device)
    stacks = {
        name: random_weight(format, layer[name].shape, device) for name in ("gate_up", "down")
    }
    call = layer["hidden"], layer["topk_ids"], layer["topk_weights"]
    weights = [weight for weight, _ in stacks.values()]
    result = ragtile.nn.Experts(*weights, **option(rows_as))(*call)
    assert raw(result) == raw(ragtile.moe(call[0], *weights, *call[1:], **option(rows_as)))
    expected = exact_moe(
        **layer | {name: values.to(device) for name, (_, values) in stacks.items()}
    )
    errors = (result - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < {"bfloat16": 0.01, "fp8_1x128": 0.08, "fp8_per_token": 0.1}[rows_as]


@each_format
def test_moving_its_parts_keeps_its_values(device, format):
    weight, values = random_weight(format, (3, 128, 161), device)
    file = io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    for moved, expected in (
        (weight[[2, 0]], values[[2, 0]]),
        (ragtile.stack([weight[1], weight[0]]), values[[1, 0]]),
        (ragtile.cat([weight[1], weight[2]]), values[1:].flatten(0, 1)),
        (torch.load(file), values),
        (copy.deepcopy(weight).to("cpu"), values),
        (pytree.tree_map(lambda part: part[1:].clone(), weight), values[1:]),
    ):
        assert_rows_equal(ragtile.dequantize(moved, torch.float32), expected)
