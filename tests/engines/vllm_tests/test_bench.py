"""The `serving` suite. On a CPU, vLLM has no kernels of its own to compare with."""

import dataclasses
import json

import pytest
import torch
from ragtile._bench.harness.runner import run_suite
from ragtile._bench.harness.suite import Conditions
from ragtile._bench.problems.serving import Offload, Workload, offloaded_workloads, workloads
from ragtile._bench.suites.serving import SUITE
from ragtile._cli import app
from typer.testing import CliRunner


def test_the_serving_suite_times_an_engine():
    arguments = "bench --suite serving --device cpu --peer ragtile --json"
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.stderr
    start_up, decode, prefill = json.loads(result.stdout)["rows"]
    assert start_up["problem"] == {"ragtile experts": ["RagtileExperts"]}
    assert start_up["figures"]["ragtile start-up (s)"] > 0
    assert (decode["name"], prefill["name"]) == ("tiny-decode-1", "tiny-prefill-2")
    assert decode["figures"]["ragtile (tokens/s)"] > 0
    assert prefill["figures"]["ragtile (tokens/s)"] > 0


def test_an_offloaded_model_follows_the_forced_routing():
    device = torch.device("cpu")
    tiny, nbytes = workloads(device)[0].model, 2 * 64 * 3 * 256 * 128 * 17 // 32
    config, offload = tiny.config | {"num_local_experts": 64}, Offload(nbytes, nbytes // 4)
    model = dataclasses.replace(tiny, name="offload-tiny", config=config, offload=offload)
    problems = offloaded_workloads(model, prompt=16)
    report = run_suite("serving", SUITE, problems, Conditions(device, (), sustained=False))
    assert not report.failures
    _, local, uniform, prefill = (row.figures for row in report.rows)
    assert local["LRU hit rate"] == pytest.approx(0.81, abs=0.02)
    assert local["ragtile hit rate"] == pytest.approx(0.81, abs=0.06)
    assert uniform["ragtile hit rate"] == pytest.approx(0.25, abs=0.08)
    assert prefill["ragtile (tokens/s)"] > 0


def test_an_nvfp4_model_prefills_with_fp8_activations():
    device = torch.device("cpu")
    (full,) = (each for each in workloads(torch.device("cuda")) if each.model.name == "w4a8-qwen")
    sizes = {"vocab_size": 128, "num_hidden_layers": 2, "hidden_size": 256, "num_experts": 8}
    config = full.model.config | sizes | {"num_attention_heads": 4, "moe_intermediate_size": 128}
    small = Workload(dataclasses.replace(full.model, config=config), "prefill", 2, 16)
    report = run_suite("serving", SUITE, [small], Conditions(device, (), sustained=False))
    assert not report.failures
    assert report.rows[-1].figures["ragtile (tokens/s)"] > 0
