"""The Quantized wrapper, and the errors of the quantizers."""

import numpy as np
import pytest
import ragtile
import torch
from reference import FORMATS, raw

X = torch.ones(4, 64)
NVFP4 = ragtile.quantize(X, "nvfp4")


def test_tensors_are_wrapped_uncopied():
    q = ragtile.Quantized(NVFP4.data, NVFP4.scales, "nvfp4", global_scale=NVFP4.global_scale)
    assert q.data is NVFP4.data
    assert q.scales is NVFP4.scales
    assert q.global_scale is NVFP4.global_scale
    assert q.to("cpu") is q
    assert "format='nvfp4', shape=[4, 64], device='cpu'" in repr(q)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_start_on_16_bytes_after_quantize_and_to(device, format):
    q = ragtile.quantize(torch.randn(2, 3, 101), format)
    moved = q.to(device)
    assert moved.device.type == device.type
    assert moved.shape == (2, 3, 101)
    assert q.data.stride() == moved.data.stride()
    assert q.data.stride(1) % 16 == 0
    assert raw(ragtile.dequantize(moved)) == raw(ragtile.dequantize(q))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "fp8"}, ValueError, "format is 'fp8'; it must be one of fp8_1x128"),
        ({"x": [1.0]}, TypeError, "x is of type list"),
        ({"x": X.double()}, TypeError, "x is torch.float64"),
        ({"x": X.to_sparse()}, TypeError, "x is sparse"),
        ({"x": X[0, 0]}, ValueError, r"x has shape \[\]"),
        ({"x": X[0], "format": "fp8_128x128"}, ValueError, r"x has shape \[64\].* 2 or more"),
        ({"x": X[:1].expand(2**31, 64)}, ValueError, "limit is 2147483647 rows"),
        ({"x": X.clone().requires_grad_()}, ValueError, "x requires a gradient"),
        ({"pow2_scales": True}, ValueError, "pow2_scales is True, but nvfp4"),
        ({"scale_layout": "tiled"}, ValueError, "scale_layout is 'tiled'"),
        ({"nibble_order": "big"}, ValueError, "nibble_order is 'big'"),
        ({"format": "fp8_1x128", "scale_layout": "swizzled"}, ValueError, "scale_layout is 'sw"),
        ({"format": "mxfp8", "nibble_order": "high_first"}, ValueError, "mxfp8 has no nibbles"),
        ({"format": "mxfp4", "global_scale": 1.0}, ValueError, "global_scale is given, but mxfp4"),
        ({"global_scale": 0.0}, ValueError, "global_scale is 0.0; it must be a positive"),
        ({"global_scale": float("nan")}, ValueError, "global_scale is nan"),
        ({"global_scale": torch.ones(4)}, ValueError, r"global_scale has shape \[4\]"),
        ({"global_scale": torch.ones(()).half()}, TypeError, "global_scale is torch.float16"),
        ({"global_scale": torch.ones((), device="meta")}, ValueError, "global_scale is on meta"),
    ],
)
def test_quantize_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        ragtile.quantize(**{"x": X, "format": "nvfp4"} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": X}, TypeError, "data is torch.float32; it must be torch.uint8"),
        ({"scales": torch.ones(4, 4)}, TypeError, "scales is torch.float32"),
        ({"scales": NVFP4.scales[:, :3]}, ValueError, r"scales has shape \[4, 3\].* \[4, 4\]"),
        ({"scale_layout": "swizzled"}, ValueError, r"swizzled scales needs \[128, 4\]"),
        ({"shape": (4, 62)}, ValueError, r"shape is \[4, 62\]"),
        ({"shape": 5}, TypeError, "shape is 5"),
        ({"global_scale": None}, ValueError, "global_scale is None; nvfp4 needs one"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, error, message):
    parts = {"data": NVFP4.data, "scales": NVFP4.scales, "format": "nvfp4", "global_scale": 1.0}
    with pytest.raises(error, match=message):
        ragtile.Quantized(**parts | change)


def test_dequantize_errors_name_the_argument():
    with pytest.raises(TypeError, match="q is of type Tensor"):
        ragtile.dequantize(X)
    with pytest.raises(TypeError, match=r"dtype is torch\.int32"):
        ragtile.dequantize(NVFP4, torch.int32)
    with pytest.raises(TypeError, match=r"call ragtile\.dequantize"):
        NVFP4.to(torch.float32)


def test_parts_swapped_after_construction_are_still_checked():
    q = ragtile.quantize(X, "mxfp8")
    q.scales = q.scales[:1]
    with pytest.raises(ValueError, match=r"q\.scales has shape \[1, 2\]; it must be \[4, 2\]"):
        ragtile.dequantize(q)


def test_a_parameter_is_accepted_when_gradients_are_off():
    with torch.no_grad():
        assert torch.equal(ragtile.dequantize(ragtile.quantize(torch.nn.Parameter(X), "mxfp8")), X)


def test_a_forward_gradient_is_not_dropped():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(X, X)
        with pytest.raises(ValueError, match="x has a forward gradient"):
            ragtile.quantize(dual, "mxfp8")


def test_a_forward_gradient_of_the_scales_is_not_dropped():
    rows = ragtile.quantize(torch.ones(1, 1, 8), "fp8_1x128")
    gate_up, down = (ragtile.quantize(torch.ones(1, n, 8), "fp8_128x128") for n in (16, 8))
    counts, weights = torch.ones(1, dtype=torch.int32), torch.ones(1, 1)
    routing = torch.zeros(1, 1, dtype=torch.int32), weights

    def dual(q):
        scales = torch.autograd.forward_ad.make_dual(q.scales.clone(), torch.ones_like(q.scales))
        return ragtile.Quantized(q.data, scales, q.format)

    with torch.autograd.forward_ad.dual_level():
        for name, call in (
            ("hidden", lambda: ragtile.moe(dual(rows[0]), gate_up, down, *routing)),
            ("gate_up", lambda: ragtile.moe(torch.ones(1, 8), dual(gate_up), down, *routing)),
            ("rows", lambda: ragtile.masked_moe(dual(rows), gate_up, down, counts)),
            ("down", lambda: ragtile.masked_moe(rows, gate_up, dual(down), counts)),
            ("weight", lambda: ragtile.linear(torch.ones(8), dual(down[0]))),
            ("weight", lambda: ragtile.grouped_linear(torch.ones(1, 8), dual(down), counts)),
            ("b", lambda: ragtile.gemm(rows[0], dual(down[0]))),
            ("q", lambda: ragtile.dequantize(dual(down))),
        ):
            with pytest.raises(ValueError, match=rf"^{name}\.scales has a forward gradient"):
                call()


def test_a_numpy_number_is_a_global_scale():
    assert ragtile.quantize(X, "nvfp4", global_scale=np.float32(0.5)).global_scale == 0.5


@pytest.mark.parametrize("format", FORMATS)
def test_torch_save_and_load(format, tmp_path):
    q = ragtile.quantize(torch.randn(3, 101), format)
    torch.save(q, tmp_path / "q.pt")
    assert raw(ragtile.dequantize(torch.load(tmp_path / "q.pt"))) == raw(ragtile.dequantize(q))
