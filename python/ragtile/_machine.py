"""What this build can do, and on what."""

import platform
import sys
from importlib.metadata import version

import torch

from ragtile import _native


def _cpu_name() -> str:
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU ({_native.CPU_INSTRUCTION_SET}, {threads} threads)"


def _gpu_summary(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    built = [int(number) for number in _native.CUDA_ARCHITECTURES.split()]
    if not built:
        abilities = "not usable by this build"
    elif major == 9:
        abilities = "GEMM and quantizers"
    elif major * 10 + minor >= min(built):
        abilities = "quantizers only; the GEMM needs Hopper"
    else:
        abilities = "too old for this build"
    return f"{torch.cuda.get_device_name(index)} (sm_{major}{minor}): {abilities}"


def overview() -> dict[str, str]:
    architectures = ", ".join(f"sm_{number}" for number in _native.CUDA_ARCHITECTURES.split())
    facts = {
        "ragtile": _native.VERSION,
        "PyTorch": torch.__version__,
        "CPU backend": _cpu_name(),
        "CUDA backend": (
            f"GEMM for sm_90a; quantizers for {architectures}"
            if architectures
            else "not built: this is a CPU-only build, made without nvcc"
        ),
    }
    gpus = {f"cuda:{index}": _gpu_summary(index) for index in range(torch.cuda.device_count())}
    return facts | (gpus or {"GPUs": "none found"})


def runs_on_gpu(needs_gemm: bool) -> bool:
    if not (_native.CUDA_ARCHITECTURES and torch.cuda.is_available()):
        return False
    major, _ = torch.cuda.get_device_capability()
    return major == 9 if needs_gemm else major >= 8


def describe(device: torch.device) -> dict[str, object]:
    """The hardware and versions behind a measurement, including those of the peers it used."""
    peers = {name: sys.modules.get(name) for name in ("deep_gemm", "comfy_kitchen", "vllm")}
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "ragtile": _native.VERSION,
        "torch": torch.__version__,
        "cuda": torch.version.cuda if device.type == "cuda" else None,
        **{
            name: getattr(peer, "__version__", None) or version(name)
            for name, peer in peers.items()
            if peer
        },
    }
