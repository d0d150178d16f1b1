"""The `serving` suite. On a CPU, vLLM has no kernels of its own to compare with."""

import json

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
