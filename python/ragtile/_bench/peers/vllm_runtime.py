"""Starts as much of vLLM as one layer needs, without reaching the network."""

import atexit
import functools
import os
import tempfile
from importlib.util import find_spec

import torch

from ragtile._bench.harness.candidate import Unavailable

# By default vLLM sends usage statistics, and finds its own address by probing a public one.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "HF_HUB_OFFLINE": "1",
}
_SETTINGS = {
    # A plug-in could put other kernels, such as ragtile's, in the place of vLLM's own.
    "VLLM_PLUGINS": "",
    # If it finds DeepGEMM, even its Triton layer rounds activation scales to powers of two, which
    # the reference does not, and gives up its fused activation and quantizer.
    "VLLM_USE_DEEP_GEMM": "0",
}


def require_vllm(device: torch.device) -> None:
    """An installed vLLM that does not start is a failure, and not merely unavailable."""
    if device.type != "cuda":
        raise Unavailable("it needs a GPU")
    if find_spec("vllm") is None:
        raise Unavailable("No module named 'vllm'")


@functools.cache
def start(device: torch.device) -> None:
    os.environ.update(OFFLINE | _SETTINGS)
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    folder = tempfile.TemporaryDirectory()  # for a store in a file, where TCP would open a port
    atexit.register(folder.cleanup)
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{folder.name}/store", 0, "gloo")
        atexit.register(distributed.destroy_distributed_environment)
        distributed.initialize_model_parallel(1, 1)
    init_workspace_manager(device)
