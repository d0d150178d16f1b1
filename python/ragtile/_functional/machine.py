"""What this build can do, and on which devices. C++ answers both questions."""

import platform
import sys
from importlib.metadata import version

import torch

from ragtile import _native
from ragtile._tensor.checks import check_choice
from ragtile._tensor.formats import BFLOAT16, FORMATS, FP8_PER_TOKEN, GEMM_PAIRS


def supports(a_format: str, b_format: str, device: torch.device | str | int = "cuda") -> bool:
    """Whether this build can multiply rows in `a_format` by weights in `b_format` on `device`.

    Plain rows have the format `"bfloat16"`. A missing GPU, or a device that is neither a CPU nor a
    CUDA GPU, gives False.
    """
    check_choice("a_format", a_format, (*FORMATS, FP8_PER_TOKEN, BFLOAT16))
    check_choice("b_format", b_format, (*FORMATS, BFLOAT16))
    return gemm_kernels(device) is not None and (a_format, b_format) in GEMM_PAIRS


def gemm_kernels(device: torch.device | str | int = "cuda") -> str | None:
    """Which kernels multiply on `device`: `"hopper"`, `"portable"` or `"cpu"`.

    It is None if the device is missing, or if this build cannot run on it.
    """
    try:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (TypeError, RuntimeError):
        raise ValueError(f"device is {device!r}; it must name a device, as 'cuda:0' does") from None
    if device.type == "cpu":
        return _native.gemm_kernels(None)
    if device.type != "cuda" or (device.index or 0) >= _gpu_count():
        return None
    gpu = torch.cuda.current_device() if device.index is None else device.index
    return None if _why_unusable(gpu) else _native.gemm_kernels(gpu)


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _why_unusable(gpu: int) -> str | None:
    if not _native.cuda_architectures():
        return "this ragtile was built without CUDA"
    return _native.why_unusable(gpu)


def why_gpu_is_unusable() -> str | None:
    """Why this build cannot run on the current GPU. None if it can, or if there is no GPU."""
    return _why_unusable(torch.cuda.current_device()) if _gpu_count() else None


def runs_on_gpu() -> bool:
    return gemm_kernels() is not None


def _cpu_name() -> str:
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU ({_native.cpu_instruction_set()}, {threads} threads)"


def _gpu_summary(gpu: int) -> str:
    if reason := _why_unusable(gpu):
        abilities = f"not usable; {reason}"
    else:
        abilities = f"GEMM and quantizers, with the {gemm_kernels(gpu)} kernels"
    major, minor = torch.cuda.get_device_capability(gpu)
    return f"{torch.cuda.get_device_name(gpu)} (sm_{major}{minor}): {abilities}"


def overview() -> dict[str, str]:
    architectures = ", ".join(f"sm_{number}" for number in _native.cuda_architectures().split())
    facts = {
        "ragtile": _native.version(),
        "PyTorch": torch.__version__,
        "CPU backend": _cpu_name(),
        "CUDA backend": (
            f"built for {architectures}"
            if architectures
            else "not built: this is a CPU-only build, made without nvcc"
        ),
    }
    gpus = {f"cuda:{gpu}": _gpu_summary(gpu) for gpu in range(_gpu_count())}
    return facts | (gpus or {"GPUs": "none found"})


def describe(device: torch.device) -> dict[str, object]:
    """The hardware and versions behind a measurement, including those of the peers it used."""
    peers = {name: sys.modules.get(name) for name in ("deep_gemm", "comfy_kitchen", "vllm")}
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "ragtile": _native.version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda if device.type == "cuda" else None,
        **{
            name: getattr(peer, "__version__", None) or version(name)
            for name, peer in peers.items()
            if peer
        },
    }
