import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from hypothesis import HealthCheck, settings
from ragtile._bench.harness import ceilings, suite, timing
from ragtile._functional.machine import runs_on_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# PyTorch keys these by an operator's name, so they could hold an earlier checkout's strides.
torch._inductor.config.fx_graph_cache = False
torch._functorch.config.enable_autograd_cache = False


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def brief_timing(monkeypatch):
    """Benchmarks take one round, against ceilings of 10 GB/s and 100 GFLOP/s."""
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0.01)
    monkeypatch.setattr(suite, "measure_ceilings", lambda _: ceilings.Ceilings(1e10, 1e11))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not runs_on_gpu():
        pytest.skip("needs a GPU")
