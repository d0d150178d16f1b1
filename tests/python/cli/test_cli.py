import json
import sys

import pytest
import ragtile
import torch
from bench import report_of, run
from ragtile._bench.harness import ceilings
from ragtile._bench.peers import pytorch
from ragtile._bench.problems import grouped as problems

pytestmark = pytest.mark.usefixtures("brief_timing")


def test_info():
    lines = run("info").stdout.splitlines()
    assert lines[0].split() == ["ragtile", ragtile.__version__]
    assert [line[:12].strip() for line in lines[2:4]] == ["CPU backend", "CUDA backend"]


def test_bench_json_has_times_and_the_floor(device):
    name = "four-rows" if device.type == "cpu" else "qwen30b-down-512"
    report = json.loads(run(f"bench --json --device {device} --match {name}").stdout)
    (row,) = report["rows"]
    (problem,) = (p for p in problems.workloads(device) if p.name == name)
    assert (
        row["figures"]["floor (us)"] == max(problem.flops / 1e11, problem.least_bytes / 1e10) * 1e6
    )
    assert row["microseconds"]["ragtile"]["median"] > 0
    has_peer = any(peer.startswith("torch") for peer in row["microseconds"])
    assert has_peer == pytorch.has_grouped_kernels(device)


def test_quantize_suite_prints_a_table_and_a_plot(device, tmp_path):
    plot = tmp_path / "plot.svg"
    command = (
        f"bench --suite quantize --device {device} --match nvfp4-256x --sustained --plot {plot}"
    )
    output = run(command).stdout
    assert "dequantize-nvfp4-256x1024" in output
    assert "cast (us)" in output
    assert "<svg" in plot.read_text()


def test_paper_suite_compares_bits_with_padding(device, tmp_path):
    name = "m1024-n512-k512-g32" if device.type == "cpu" else "m8192-n3072-k3072-g32"
    plot = tmp_path / "plot.png"
    result = run(f"bench --suite paper --json --device {device} --match {name} --plot {plot}")
    (row,) = json.loads(result.stdout)["rows"]
    assert row["same_bits"]["pad + ragtile"]
    assert device.type == "cpu" or row["allocated_bytes"]["ragtile"] == 8192 * 3072 * 2
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_training_suite_times_each_job(device):
    name = "small-groups" if device.type == "cpu" else "qwen30b-down"
    report = json.loads(
        run(f"bench --suite training --json --device {device} --match {name}").stdout
    )
    rows = {row["job"]: row for row in report["rows"]}
    assert rows["weight gradient, added"]["microseconds"]["ragtile"]["median"] > 0
    assert 50 < rows["step"]["figures"]["saved (% of BF16)"] < 60
    speed_up = report["summary"].get("step, weights cached: speed-up over torch BF16, least", 0)
    assert (speed_up > 0) == pytorch.has_grouped_kernels(device)


def test_layer_suite_times_the_forward_pass_and_a_step(device):
    name = "small-256" if device.type == "cpu" else "qwen30b-4096"
    report = json.loads(run(f"bench --suite layer --json --device {device} --match {name}").stdout)
    assert len(report["rows"]) == 6, report
    forward, *steps = report["rows"]
    assert forward["figures"]["x its GEMMs"] > 0
    for step in steps:
        assert "ragtile" in step["microseconds"]
        assert ("transformers BF16" in step["microseconds"]) == pytorch.has_grouped_kernels(device)


@pytest.mark.parametrize(
    "problem",
    [
        "--suite microscaled --match four-rows",
        "--suite training --match small-groups",
        "--suite layer --match small-256",
    ],
)
def test_pytorch_is_left_out_where_it_has_no_grouped_kernels(problem, monkeypatch):
    monkeypatch.setattr(pytorch, "has_grouped_kernels", lambda _: False)
    result = run(f"bench --device cpu {problem}")
    assert result.exit_code == 0
    assert "PyTorch has grouped kernels only for sm_90 and sm_100" in result.stdout


def test_microscaled_suite_times_each_format(device):
    name = "four-rows" if device.type == "cpu" else "qwen30b-down-512"
    output = run(f"bench --suite microscaled --device {device} --match {name} --peer FP8").stdout
    for format in ("nvfp4", "mxfp4", "mxfp8"):
        assert f"{format} decode: speed-up over ragtile FP8" in output


def test_fp8_rows_suite_times_each_kind_of_weights(device):
    name = "four-rows" if device.type == "cpu" else "qwen30b-down-512"
    output = run(f"bench --suite fp8-rows --device {device} --match {name}").stdout
    for kind in ("per-channel", "fp8_1x128", "mxfp4"):
        assert f"{kind}: speed-up over ragtile block FP8" in output


@pytest.mark.parametrize(
    ("options", "rows"),
    [("--match four-rows", 1), ("--suite quantize --match mxfp4-256x", 2), ("--suite training", 4)],
)
def test_ragtile_can_be_timed_alone(options, rows, tmp_path):
    plot = tmp_path / "plot.svg"
    result = run(f"bench --json --device cpu --peer ragtile --plot {plot} {options}")
    timed = [list(row["microseconds"]) for row in json.loads(result.stdout)["rows"]]
    assert timed == [["ragtile"]] * rows
    assert "<svg" in plot.read_text()


def test_a_wrong_quantizer_is_never_timed(monkeypatch):
    quantize = ragtile.quantize
    monkeypatch.setattr(ragtile, "quantize", lambda x, *a, **k: quantize(-x, *a, **k))
    result = run("bench --device cpu --suite quantize --match mxfp8-256x")
    assert result.exit_code == 1
    assert "ragtile on quantize-mxfp8-256x1024: row 0 is off by" in result.stderr


def test_a_wrong_result_is_never_timed(monkeypatch):
    multiply = ragtile.grouped_gemm
    monkeypatch.setattr(
        ragtile, "grouped_gemm", lambda *a: multiply(*a).index_fill(0, torch.tensor([5]), 0)
    )
    result = run("bench --device cpu --match four-rows")
    assert result.exit_code == 1
    assert "ragtile on four-rows: row 5 is off by 100.00%" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--match nothing", "no problem's name contains 'nothing'"),
        ("--match (rows", "--match is '(rows', which is not a regular expression"),
        ("--peer nobody", "no peer's name contains 'nobody'"),
        ("--suite edges", "runs only on a GPU"),
        ("--plot missing/plot.png", "--plot is missing/plot.png"),
    ],
)
def test_bench_errors(options, message):
    result = run(f"bench --device cpu {options}")
    assert result.exit_code == 1
    assert message in result.stderr


def test_the_workloads_ship_with_the_package():
    by_name = {problem.name: problem for problem in problems.workloads(torch.device("cuda"))}
    assert len(by_name) == 20
    stated = ceilings.Ceilings(3.1e12, 1516e12)
    for name, floor in {"paper-long": 1269, "qwen30b-up-8": 8.1, "dsv3-down-2k": 162}.items():
        problem = by_name[name]
        measured = stated.floor_microseconds(problem.flops, problem.least_bytes)
        assert measured == pytest.approx(floor, rel=0.01)


def test_the_quantizers_variants_are_checked_and_timed():
    report = report_of("--suite quantize-variants --device cpu --match nvfp4-256x")
    variants = [row["problem"]["variant"] for row in report["rows"]]
    assert variants == ["default", "transposed", "search", "weighted-search"]
    assert all(set(row["microseconds"]) == {"ragtile", "cast"} for row in report["rows"])


def test_the_serving_suite_says_that_it_needs_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    result = run("bench --suite serving --device cpu")
    assert result.exit_code == 1
    assert "the serving suite needs vllm, which is not installed" in result.stderr
