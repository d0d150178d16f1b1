"""The `jobs` suite."""

import pytest
import torch
from bench import report_of

pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("brief_timing")


def test_every_job_is_timed_beside_stock_transformers():
    converting, *others = report_of("--suite jobs --device cpu")["rows"]
    assert converting["figures"]["taken in (GB/s)"] > 0
    assert [row["name"].removeprefix("tiny-") for row in others] == [
        *("load-format", "load-folder", "generate", "generate-static"),
        *("lora-16", "lora-128", "train-16", "train-128"),
    ]
    for row in others:
        assert list(row["microseconds"]) == ["ragtile", "transformers"]
        assert 0 < row["figures"]["error of the logits"] < 0.2


def test_a_wrong_model_is_not_timed(monkeypatch):
    from ragtile.integrations import transformers as integration

    def with_another_head(*arguments, load=integration.from_pretrained, **options):
        model = load(*arguments, **options)
        torch.nn.init.normal_(model.lm_head.weight, std=0.02)
        return model

    monkeypatch.setattr(integration, "from_pretrained", with_another_head)
    report = report_of("--suite jobs --device cpu --match load-folder", exit_code=1)
    assert not report["rows"]
    assert "logits are 1" in report["failures"][0]
