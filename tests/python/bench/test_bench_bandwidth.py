"""The `bandwidth` suite."""

import pytest
import ragtile
from bench import report_of
from ragtile._bench.suites import bandwidth

pytestmark = pytest.mark.usefixtures("brief_timing")

EXPERT_BYTES = 3 * 1024 * 512 * (1 / 2 + 1 / 32)


def test_one_token_reads_each_copy_s_experts_in_turn_beside_bfloat16(monkeypatch):
    monkeypatch.setattr(bandwidth, "UNCACHED_BYTES", 40 * EXPERT_BYTES)
    read, moe = set(), ragtile.moe

    def recording(hidden, gate_up, down, ids, weights):
        read.update((down.data.data_ptr(), expert) for expert in ids[0].tolist())
        return moe(hidden, gate_up, down, ids, weights)

    monkeypatch.setattr(ragtile, "moe", recording)
    (row,) = report_of("--suite bandwidth --device cpu --match granite-1b-mxfp4-t1$")["rows"]
    assert len(read) == 2 * 32
    assert list(row["microseconds"]) == ["ragtile", "torch BF16"]
    assert len(row["variants"]) == 2
    seconds = row["microseconds"]["ragtile"]["median"] / 1e6
    share = 8 * EXPERT_BYTES / seconds / 1e10
    assert row["figures"]["share of bandwidth (%)"] == pytest.approx(100 * share, rel=1e-3)
