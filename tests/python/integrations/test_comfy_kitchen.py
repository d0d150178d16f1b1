"""Against the real comfy-kitchen package."""

import logging
import runpy
import sys
from pathlib import Path

import pytest
import ragtile
import torch
from manual import run_recipe
from reference import FLOATS, raw

kitchen = pytest.importorskip("comfy_kitchen")

from comfy_kitchen.backends import eager  # noqa: E402
from comfy_kitchen.registry import registry  # noqa: E402
from comfy_kitchen.tensor import QuantizedTensor  # noqa: E402
from ragtile.integrations import comfy_kitchen as backend  # noqa: E402

FUNCTIONS = ["quantize_nvfp4", "dequantize_nvfp4", "quantize_mxfp8", "dequantize_mxfp8"]
SHAPES = [((256, 1024), False), ((130, 96), False), ((129, 70), True), ((3, 5), True)]
NODE = Path(__file__).parents[3] / "examples/comfyui_node/__init__.py"


@pytest.fixture(autouse=True)
def _loaded_as_a_custom_node():
    node = runpy.run_path(NODE)
    assert node["NODE_CLASS_MAPPINGS"] == {}


@pytest.fixture
def calls(monkeypatch):
    """The names of our functions, as comfy-kitchen calls them."""
    called = []
    for name in FUNCTIONS:

        def recording(name=name, function=getattr(backend, name), **arguments):  # noqa: B008
            called.append(name)
            return function(**arguments)

        monkeypatch.setattr(backend, name, recording)
    return called


def assert_same_tensors(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype, ours.is_contiguous()) == (theirs.shape, theirs.dtype, True)
        assert raw(ours) == raw(theirs)


def test_registering_again_changes_nothing():
    order = list(registry._priority)
    run_recipe("comfyui.md", "register()")
    assert registry._priority == order
    assert {registry.get_capable_backend(name) for name in FUNCTIONS} == {"ragtile"}


@pytest.mark.parametrize(
    ("on_gpu", "reason", "level", "ending"),
    [
        (True, None, "INFO", ", on the GPU and the CPU."),
        (False, None, "INFO", " on the CPU only: PyTorch finds no CUDA GPU."),
        (False, "it is too old", "WARNING", " on the CPU only, not on the GPU: it is too old."),
    ],
)
def test_the_node_says_where_it_is_active(monkeypatch, caplog, on_gpu, reason, level, ending):
    monkeypatch.setattr(ragtile, "gemm_kernels", lambda: "hopper" if on_gpu else None)
    monkeypatch.setattr(ragtile, "why_gpu_is_unusable", lambda: reason)
    with caplog.at_level(logging.INFO):
        runpy.run_path(NODE)
    active = f"ragtile {ragtile.__version__} is active as comfy-kitchen's NVFP4 and MXFP8 backend"
    assert [(line.levelname, line.message) for line in caplog.records] == [(level, active + ending)]


def test_the_node_says_that_it_is_disabled(monkeypatch, caplog):
    monkeypatch.setattr(registry, "_disabled", {"ragtile"})
    runpy.run_path(NODE)
    assert caplog.messages == ["ragtile is not active: its backend is disabled in comfy-kitchen."]


def test_the_node_names_the_python_that_lacks_a_package(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, backend.__name__, None)
    with pytest.raises(ImportError) as error:
        runpy.run_path(NODE)
    assert caplog.messages == [f"ragtile is not active: {error.value}, in {sys.executable}"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("hi_first", [True, False])
@pytest.mark.parametrize(("shape", "pad"), SHAPES)
def test_nvfp4_has_the_bytes_of_the_eager_backend(device, calls, shape, pad, hi_first, dtype):
    x = torch.randn(shape).to(dtype)
    scale = x.abs().max().float() / 2688
    data, scales = eager.quantize_nvfp4(x, scale, pad_16x=pad, hi_first=hi_first)
    ours = kitchen.quantize_nvfp4(x.to(device), scale.to(device), pad_16x=pad, hi_first=hi_first)
    assert_same_tensors(ours, (data, scales))

    decoded = kitchen.dequantize_nvfp4(ours[0], scale, ours[1], torch.float32, hi_first)
    expected = eager.dequantize_nvfp4(data, scale, scales, torch.float32, hi_first)
    assert_same_tensors([decoded], [expected])
    assert calls == FUNCTIONS[:2]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "pad"), SHAPES)
def test_mxfp8_has_the_bytes_of_the_eager_backend(device, calls, shape, pad, dtype):
    x = torch.randn(shape).to(dtype)
    expected = eager.quantize_mxfp8(x, pad_32x=pad)
    ours = kitchen.quantize_mxfp8(x.to(device), pad_32x=pad)
    assert_same_tensors(ours, expected)
    decoded = kitchen.dequantize_mxfp8(*ours, dtype)
    assert_same_tensors([decoded], [eager.dequantize_mxfp8(*expected, dtype)])
    assert calls == FUNCTIONS[2:]


@pytest.mark.parametrize(
    ("layout", "format"), [("TensorCoreNVFP4Layout", "nvfp4"), ("TensorCoreMXFP8Layout", "mxfp8")]
)
def test_quantized_tensor_works_through_the_backend(device, calls, layout, format):
    x = torch.randn(100, 70, dtype=torch.bfloat16, device=device)
    tensor = QuantizedTensor.from_float(x, layout)
    options = {"global_scale": tensor.params.scale} if format == "nvfp4" else {}
    assert torch.equal(
        tensor.dequantize(), ragtile.dequantize(ragtile.quantize(x, format, **options))
    )
    assert calls == [f"quantize_{format}", f"dequantize_{format}"]


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"x has shape \[4, 40\].* unless pad_32x is set"):
        kitchen.quantize_mxfp8(torch.ones(4, 40))
    data, scales = kitchen.quantize_mxfp8(torch.ones(4, 32))
    with pytest.raises(ValueError, match=r"scales has shape \[4, 4\].* needs \[128, 4\]"):
        kitchen.dequantize_mxfp8(data, scales[:4])
