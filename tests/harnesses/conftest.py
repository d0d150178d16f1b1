import os

import pytest
import torch

# By default, TRL reports each trainer that it makes to the hub.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(autouse=True)
def _seed_and_leave_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    torch.manual_seed(0)


@pytest.fixture
def name(tmp_path):
    """A tiny mixture of experts, with a tokenizer that can chat."""
    import transformers
    from calibration import CHAT_TEMPLATE, model_with_tokenizer

    model_with_tokenizer(folder := tmp_path / "model", "qwen3_moe")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="\r")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)
