import os

import pytest
import torch

os.environ.update(
    RAGTILE_VLLM="1",
    TRITON_INTERPRET=str(int(not torch.cuda.is_available())),  # for the runner's own small kernels
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def log(engine_log):
    from ragtile.integrations.vllm._method import LOG

    return engine_log(LOG, "vLLM")
