"""The `interfaces` suite."""

import json
import subprocess
import sys

import pytest
import ragtile
import torch.distributed as dist
from bench import report_of

pytestmark = pytest.mark.usefixtures("brief_timing")


def test_the_layer_s_interfaces_give_the_result_of_moe(device):
    model = "small" if device.type == "cpu" else "qwen30b"
    rows = report_of(f"--suite interfaces --device {device} --match {model}.*t16$")["rows"]
    assert [row["job"] for row in rows] == ["expert-parallel", "masked"] * 2
    assert all(list(row["microseconds"]) == ["ragtile", "plain call"] for row in rows)
    assert all(row["same_bits"]["plain call"] for row in rows[::2])
    assert not dist.is_initialized()


def test_a_wrong_interface_fails_the_run(monkeypatch):
    right = ragtile.masked_moe
    monkeypatch.setattr(ragtile, "masked_moe", lambda *a, **k: right(*a, **k).roll(1, 0))
    report = report_of("--suite interfaces --device cpu --match masked.*nvfp4-t16$", exit_code=1)
    assert "is off by" in report["failures"][0]


def test_comfy_kitchen_is_timed_with_our_backend():
    """In a new process, since the backend stays registered."""
    pytest.importorskip("comfy_kitchen")
    options = "bench --json --suite interfaces --device cpu --match comfy.*-dequantize-nvfp4-256x"
    output = subprocess.check_output([sys.executable, "-m", "ragtile", *options.split()])
    (row,) = json.loads(output)["rows"]
    assert row["differences"] == {"plain call": 0}  # Its own decoder rounds twice.
