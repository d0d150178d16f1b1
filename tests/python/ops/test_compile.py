import pytest
import ragtile
import torch
from layers import quantized, random_layer, with_gradients
from operands import normal, offsets
from reference import FORMATS, raw
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def _allclose_for_fp8(monkeypatch):
    """opcheck looks for changed inputs with torch.allclose, which has no FP8 kernel."""
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **kw: allclose(a.float(), b.float(), **kw))


class Recorder(TorchDispatchMode):
    """Keeps one call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "ragtile":
            plain = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
            self.calls[operator.name()] = operator, plain, options
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("format", FORMATS)
def test_opcheck_quantizers(device, format):
    x = torch.randn(2, 5, 100, device=device)
    search = {"method": "search", "importance": x[:, 0].abs()} if format.endswith("fp4") else {}
    with Recorder() as recorder:
        ragtile.dequantize(ragtile.quantize(x, format, **search))
    assert len(recorder.calls) == 2
    for call in recorder.calls.values():
        torch.library.opcheck(*call)


def test_opcheck_every_operator(device):
    layer = random_layer(9, 2, 2, 40, 24, device, biases=True)
    x, weight, offs = layer["hidden"], layer["gate_up"], offsets([4, 5], device)
    b, total = ragtile.quantize(weight, "nvfp4"), torch.zeros_like(weight, dtype=torch.float32)
    with Recorder() as recorder:
        stored = quantized(layer)
        ragtile.moe(**stored, out=ragtile.moe(**stored))
        masked = (x[:8].view(2, 4, 40), stored["gate_up"], stored["down"], offs // 3)
        ragtile.masked_moe(*masked, out=ragtile.masked_moe(*masked))
        with_gradients(ragtile.moe, layer, x)
        with_gradients(ragtile.moe, stored, x)
        cache = ragtile.WeightCache(weight.clone().requires_grad_())
        ragtile.grouped_linear(x, cache, offs, accumulate_into=total).sum().backward()
        bias = layer["gate_up_bias"].clone().requires_grad_()
        ragtile.grouped_linear(x, cache, offs, bias=bias).sum().backward()
        for multiply, arguments in (
            (ragtile.grouped_gemm, (x, b, offs)),
            (ragtile.masked_grouped_gemm, (x[:8].view(2, 4, 40), b, offs // 3)),
            (ragtile.gemm, (x, ragtile.quantize(weight[0], "mxfp8"))),
        ):
            bias = torch.randn(arguments[1].shape[:-1], device=device)
            multiply(*arguments, bias=bias, out=multiply(*arguments, out_dtype=torch.float16))
        ragtile.dequantize(ragtile.quantize(x, "mxfp4"))
        ragtile.quantize(x, "fp8_per_token")
        rows, dense = x.bfloat16(), weight[0].bfloat16()
        norm = ragtile.Norm(x[0], 1e-6, rows + 1)
        ragtile.linear(rows, dense)
        ragtile.norm_linear(rows, norm, dense)
        ragtile.route(rows, dense, 2)
        ragtile.norm_route(rows, norm, dense, 2, activation_format="fp8_1x128")
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("ragtile::")}
    registered.remove("ragtile::without_gradient")  # Only an exported program has it.
    assert registered == recorder.calls.keys()
    for call in recorder.calls.values():
        torch.library.opcheck(*call)


def test_a_whole_graph_with_dynamic_rows_equals_eager(device):
    _, b, _ = normal([0, 0], 136, 200, device)

    def layer(x, b, offs):
        a = ragtile.quantize(x * 2, "fp8_1x128")
        out = torch.empty(len(x), 136, device=x.device)
        ragtile.grouped_gemm(a, b, offs, out=out)
        return ragtile.grouped_gemm(a, b, offs), out * 2

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for m in (8, 0, 1, 129):
        arguments = (torch.randn(m, 200, device=device), b, offsets([m // 2, m - m // 2], device))
        assert list(map(raw, compiled(*arguments))) == list(map(raw, layer(*arguments)))


def test_quantizers_compile(device):
    def round_trips(x):
        results = [
            *(ragtile.quantize(x, format) for format in FORMATS),
            ragtile.quantize(x, "nvfp4", global_scale=0.01, scale_layout="swizzled"),
        ]
        return results[2], [ragtile.dequantize(q) for q in results]

    compiled = torch.compile(round_trips, fullgraph=True)
    for rows in (5, 130):
        x = torch.randn(rows, 101, device=device)
        (q, values), (eager_q, eager_values) = compiled(x), round_trips(x)
        assert (raw(q.scales), q.shape) == (raw(eager_q.scales), eager_q.shape)
        assert list(map(raw, values)) == list(map(raw, eager_values))
