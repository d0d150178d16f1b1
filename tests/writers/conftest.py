import os

import pytest
import torch

# PyTorch 2.16 has no TorchScript, and ModelOpt 0.49 still marks some functions to be compiled.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

# GPTQModel takes half the cores, and fails if that is fewer than two.
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
# It would otherwise spend most of the run on compiling C++ and graphs.
os.environ |= {"GPTQMODEL_DISABLE_PACK_EXT": "1", "TORCH_COMPILE_DISABLE": "1"}


def pytest_collection_modifyitems(items):
    """AutoRound and GPTQModel replace transformers' classes for good, so they come last."""
    items.sort(key=lambda item: item.path.name == "test_int4_writers.py")


@pytest.fixture(autouse=True)
def _seed_and_leave_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Some writers leave logs.
    torch.manual_seed(0)
