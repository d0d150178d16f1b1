import os

import pytest
import torch

os.environ.update(
    RAGTILE_VLLM="1",
    RAGTILE_PORTABLE_KERNELS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)
if not torch.cuda.is_available():
    # vLLM then accepts Triton without a driver, which interprets the runner's own small kernels.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def log(engine_log):
    from ragtile.integrations.vllm._method import LOG

    return engine_log(LOG, "vLLM")
