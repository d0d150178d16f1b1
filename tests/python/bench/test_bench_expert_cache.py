"""The `expert-cache` suite."""

import pytest
from bench import report_of

pytestmark = pytest.mark.usefixtures("brief_timing")


def test_only_a_small_pool_misses():
    whole, quarter = report_of("--suite expert-cache --device cpu --match t16-")["rows"]
    assert list(whole["microseconds"]) == ["ragtile", "resident"]
    assert whole["figures"] == {"missed (MB)": 0, "their plain copy (us)": 0}
    layer_megabytes = 16 * 3 * 256 * 128 / 1e6
    assert 0.5 < quarter["figures"]["missed (MB)"] / layer_megabytes < 1
