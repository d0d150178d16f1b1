"""What ragtile says that it can do, and what it does where it cannot."""

import itertools

import pytest
import ragtile
import torch
from checkpoints import run, weight
from ragtile import _native
from ragtile._cli import app
from reference import FORMATS
from safetensors.torch import save_file
from typer.testing import CliRunner

OLD_DRIVER = "the driver is too old; install a newer one"


def test_supports_says_which_pairs_multiply(device):
    x = torch.ones(4, 256, dtype=torch.bfloat16, device=device)  # more than one block in a row
    formats = [*FORMATS, "bfloat16"]
    for a_format, b_format in itertools.product([*formats, "fp8_per_token"], formats):
        a, b = (x if f == "bfloat16" else ragtile.quantize(x, f) for f in (a_format, b_format))
        stored_as = getattr(a, "format", a_format)  # Rows with one scale are fp8_1x128 too.
        if any(ragtile.supports(name, b_format, device) for name in (a_format, stored_as)):
            error = 2**-4 if a_format == "fp8_per_token" else 0.01  # It rounds the weights too.
            assert ragtile.gemm(a, b).float().mean().item() == pytest.approx(256, rel=error)
        else:
            with pytest.raises((TypeError, ValueError)):
                ragtile.gemm(a, b)


@pytest.mark.parametrize("device", ["meta", f"cuda:{torch.cuda.device_count()}", 100])
def test_a_missing_device_supports_nothing(device):
    assert ragtile.supports("fp8_1x128", "fp8_128x128", device) is False
    assert ragtile.gemm_kernels(device) is None


def test_info_names_the_kernels_that_a_product_launches(device):
    kernels = ragtile.gemm_kernels(device)
    if device.type == "cpu":
        assert kernels == "cpu"
        return
    x = torch.ones(4, 128, dtype=torch.bfloat16, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ragtile.linear(x, ragtile.quantize(x, "nvfp4")).cpu()
    (name,) = (event.name for event in profile.events() if "gemm_kernel" in event.name)
    assert {"hopper": "sm90::", "portable": "sm80::"}[kernels] in name
    output = " ".join(CliRunner().invoke(app, ["info"], catch_exceptions=False).stdout.split())
    assert f"with the {kernels} kernels" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("fp8", "nvfp4"), "a_format is 'fp8'; it must be one of"),
        (("bfloat16", None), "b_format is None; it must be one of"),
        (("bfloat16", "nvfp4", "gpu"), "device is 'gpu'"),
    ],
)
def test_supports_refuses_unknown_names(arguments, message):
    with pytest.raises(ValueError, match=message):
        ragtile.supports(*arguments)


@pytest.fixture
def _old_driver(monkeypatch):
    """PyTorch can use the GPU, and our CUDA runtime cannot."""
    monkeypatch.setattr("ragtile._functional.machine._gpu_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(_native, "cuda_architectures", lambda: "90")
    monkeypatch.setattr(_native, "why_unusable", lambda _: OLD_DRIVER)


@pytest.mark.usefixtures("_old_driver")
def test_info_reports_an_old_driver():
    output = " ".join(CliRunner().invoke(app, ["info"], catch_exceptions=False).stdout.split())
    assert f"H100 (sm_90): not usable; {OLD_DRIVER}" in output


@pytest.mark.usefixtures("_old_driver")
def test_the_converter_falls_back_to_the_cpu_and_says_so(tmp_path):
    source = tmp_path / "in.safetensors"
    save_file({"a.weight": weight(128, 128)}, source)
    result = run(source, tmp_path / "out.safetensors", "mxfp8 --include *")
    assert f"warning: converting on the CPU, because {OLD_DRIVER}" in result.stderr
    assert "on cpu." in result.stdout
