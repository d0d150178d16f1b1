"""What the benchmark keeps, and what it reports, when a candidate fails."""

import time

import pytest
import ragtile
import torch
from bench import report_of, run
from ragtile._bench.harness import runner
from ragtile._bench.harness.candidate import Candidate, Unavailable
from ragtile._bench.harness.compare import compare
from ragtile._bench.harness.report import Row

pytestmark = pytest.mark.usefixtures("brief_timing")

DENSE_LINEAR = "--suite dense --device cpu --match nvfp4"


def compare_with(peers):
    ones = torch.ones(2, 3)
    makers = {"ragtile": right, **peers}
    return compare(Row("ones", {}), makers, [ones], [ones], sustained=False)


def right(x):
    return Candidate(lambda: x)


def raising(error):
    def function(*_):
        raise error

    return function


def test_a_peer_s_known_fault_is_reported_beside_its_time():
    row = compare_with({"peer": lambda x: Candidate(lambda: -x, known_fault="it has a race")})
    assert list(row.microseconds) == ["ragtile", "peer"]
    assert row.faults["peer"].endswith("row 0 is off by 200.00% of its norm; it has a race")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (raising(KeyError("layout")), "KeyError: 'layout'"),
        (lambda _: Candidate(raising(OSError("no kernel\nat all"))), "OSError: no kernel"),
        (lambda x: Candidate(lambda: -x), "row 0 is off by 200.00% of its norm"),
        (lambda x: Candidate([x].pop), "IndexError: pop from empty list"),
    ],
    ids=["set-up", "first call", "wrong result", "timing"],
)
def test_a_failing_variant_costs_only_its_own_time(make, message):
    row = compare_with({"peer/bad": make, "peer/good": right, "other": right})
    assert row.failures == {"peer/bad": f"peer/bad on ones: {message}"}
    assert list(row.microseconds) == ["ragtile", "peer", "other"]
    assert list(row.variants) == ["peer/good"]


def test_a_peer_s_time_is_its_fastest_variant_s():
    row = compare_with(
        {
            "peer/slow": lambda x: Candidate(lambda: time.sleep(0.01) or x),
            "peer/fast": lambda x: Candidate(lambda: x * 1.25, tolerance=0.5),
            "peer/absent": raising(Unavailable("not here")),
        }
    )
    assert row.microseconds["peer"] == row.variants["peer/fast"] != row.variants["peer/slow"]
    assert row.differences == {"peer": pytest.approx(0.25)}
    assert row.unavailable == row.failures == {}


def test_a_failing_peer_is_in_the_report_and_the_exit_status(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear", raising(RuntimeError("no kernel")))
    result = run(f"bench {DENSE_LINEAR}")
    assert result.exit_code == 1
    assert "FAILED torch BF16 on 512x256-nvfp4-linear-m64: RuntimeError: no kernel" in result.stdout
    assert "[2/2] 512x256-nvfp4-linear-m64 | ragtile " in result.stderr


@pytest.mark.parametrize("usable", [True, False])
def test_a_failing_problem_ends_the_run_only_if_the_device_faulted(monkeypatch, usable):
    moe = ragtile.moe
    monkeypatch.setattr(ragtile, "moe", lambda x, *rest: moe(x, *rest) * (len(x) != 16))
    monkeypatch.setattr(runner, "_is_usable", lambda _: usable)
    report = report_of("--suite tokens --device cpu --match small-nvfp4", exit_code=1)
    assert [row["problem"]["tokens"] for row in report["rows"]] == ([1, 256] if usable else [1])
    assert report["failures"][0].startswith("ragtile on small-nvfp4-t16")
    assert ("the GPU faulted" in report["failures"][-1]) != usable
