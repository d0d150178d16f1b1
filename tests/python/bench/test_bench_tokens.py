"""The `tokens` and `dense` suites."""

import pytest
import ragtile
import torch
from bench import report_of
from ragtile._bench.peers import vllm_layer
from ragtile._bench.problems import tokens
from ragtile._bench.problems.dense import dense_problems

pytestmark = pytest.mark.usefixtures("brief_timing")

CUDA = torch.device("cuda")


def test_tokens_suite_times_each_format(device, tmp_path):
    match = "-t(1|256)$" if device.type == "cpu" else "(qwen30b|gpt-oss).*-t(1|256)$"
    plot = tmp_path / "plot.svg"
    report = report_of(f"--suite tokens --device {device} --match {match} --plot {plot}")
    formats = [row["problem"]["format"] for row in report["rows"]]
    four_bits = ["mxfp4", "nvfp4", "int4_g32", "int4_g128"]
    each = ["fp8_128x128", *four_bits, "mxfp4-fp8", *(f"{name}-w4a8" for name in four_bits), "bf16"]
    assert formats[::2] == formats[1::2] == [*each, "mxfp4", "mxfp4-fp8", "mxfp4-w4a8"]
    for row in report["rows"]:
        assert ("vLLM" in row["microseconds"]) != ("vLLM" in row["unavailable"])
    assert report["summary"]["4-bit, 256+ tokens: x floor, geometric mean"] > 0
    assert plot.read_text().count('<g id="axes_') == 14


def test_the_floor_counts_only_live_experts():
    (row,) = report_of("--suite tokens --device cpu --match small-mxfp4-t1$")["rows"]
    expert = 3 * 256 * 128 * (1 / 2 + 1 / 32)
    token = 2 * 256 * 2 + 4 * (4 + 4)
    assert row["figures"]["live experts"] == 4
    assert row["figures"]["floor (us)"] == pytest.approx((4 * expert + token) / 1e10 * 1e6)


def test_weights_are_made_once_for_all_batch_sizes(monkeypatch):
    made, make = [], tokens.random_weights
    monkeypatch.setattr(tokens, "random_weights", lambda *a: made.append(a[1]) or make(*a))
    assert len(report_of("--suite tokens --device cpu --match small-..fp4-t")["rows"]) == 6
    assert made == ["mxfp4", "mxfp4", "nvfp4", "nvfp4"]


@pytest.mark.parametrize("dropped", ["gate_up_bias", "down_bias", "up_offset", "interleaved"])
def test_the_check_notices_a_missing_part_of_gpt_oss(monkeypatch, dropped):
    moe = ragtile.moe

    def incomplete(*operands, **options):
        del options[dropped]
        return moe(*operands, **options)

    monkeypatch.setattr(ragtile, "moe", incomplete)
    report = report_of("--suite tokens --device cpu --match gpt-oss.*t1$", exit_code=1)
    assert report["rows"] == []
    assert "row 0 is off by" in report["failures"][0]


def test_routings_are_repeatable_and_skewed():
    problems = {problem.name: problem for problem in tokens.tokens_problems(CUDA)}
    assert len(problems) == 252
    routings = torch.stack(problems["qwen30b-mxfp4-t64"].routings())
    assert routings.shape == (16, 64, 8)
    assert torch.equal(routings, torch.stack(problems["qwen30b-nvfp4-t64"].routings()))
    assert (routings.sort().values.diff() > 0).all()
    # Even popularity would leave 126 of the 128 experts live.
    assert 116 < sum(len(ids.unique()) for ids in routings) / 16 < 122


@pytest.mark.parametrize(
    ("parts", "rows"),
    [(1, [[1, 2, 0], [3, 4, 0], [0] * 3, [0] * 3]), (2, [[1, 2, 0], [0] * 3, [3, 4, 0], [0] * 3])],
)
def test_vllm_s_padded_parameters_are_filled_part_by_part(parts, rows):
    target = torch.full((1, 4, 3), 9, dtype=torch.uint8)
    bits = torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8)
    vllm_layer.fill(target, bits.view(torch.float8_e8m0fnu), parts)
    assert target[0].tolist() == rows


def test_dense_suite_gives_each_call_its_peer(device, tmp_path):
    match = "-m1$" if device.type == "cpu" else "7168x2048.*-m1$"
    plot = tmp_path / "plot.svg"
    report = report_of(f"--suite dense --device {device} --match {match} --plot {plot}")
    peers = {row["job"]: [*row["microseconds"], *row["unavailable"]] for row in report["rows"]}
    assert peers == {
        "fp8_128x128-gemm": ["ragtile", "DeepGEMM"],
        "fp8_128x128-linear": ["ragtile", "torch BF16"],
        "nvfp4-linear": ["ragtile", "torch BF16"],
        "int4_g32-linear": ["ragtile", "torch BF16"],
        "int4_g128-linear": ["ragtile", "torch BF16"],
        "bf16-linear": ["ragtile", "torch BF16"],
    }
    assert plot.read_text().count('<g id="axes_') == 6
    assert len({problem.name for problem in dense_problems(CUDA)}) == 120
