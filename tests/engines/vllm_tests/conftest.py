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


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    store = tmp_path_factory.mktemp("rank") / "store"
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel()
    yield
    distributed.cleanup_dist_env_and_memory()


@pytest.fixture
def any_vllm_kernel():
    """None of vLLM's kernels is compiled here, so its choice among them would fail."""
    from vllm.model_executor.layers.quantization.online import requantization

    with requantization.skip_checkpoint_backend_selection():
        yield
