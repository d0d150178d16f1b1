import pytest
import torch

# PyTorch 2.16 has no TorchScript, and ModelOpt 0.49 still marks some functions to be compiled.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
