"""The entry points, as installed. Neither engine is imported."""

import os
import subprocess
import sys
import types
from importlib.metadata import entry_points

import pytest
from ragtile.integrations._engines import abbreviate

ENGINES = pytest.mark.parametrize(
    ("engine", "group", "switch", "error"),
    [
        ("vllm", "vllm.general_plugins", "RAGTILE_VLLM", Exception),
        # SGLang would log an Exception and carry on.
        ("sglang", "sglang.srt.plugins", "RAGTILE_SGLANG", SystemExit),
    ],
)


def _register(group):
    (entry_point,) = entry_points(group=group, name="ragtile")
    entry_point.load()()


def test_without_the_switches_nothing_else_is_imported():
    program = """
import sys
from importlib.metadata import entry_points
before = set(sys.modules)
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    entry_points(group=group)["ragtile"].load()()
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAGTILE_")}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["_ragtile_plugins"]


@ENGINES
def test_a_switch_must_be_0_or_1(monkeypatch, engine, group, switch, error):
    monkeypatch.setenv(switch, "yes")
    with pytest.raises(error, match=f"{switch} is 'yes'; it must be 0 or 1"):
        _register(group)


@ENGINES
def test_an_engine_without_the_hooks_is_an_error(monkeypatch, engine, group, switch, error):
    old = types.ModuleType(engine)
    old.__version__ = "0.1"
    monkeypatch.setitem(sys.modules, engine, old)
    monkeypatch.setenv(switch, "1")
    with pytest.raises(error, match=rf"{switch} is 1, but \w+ 0.1 lacks a hook .* unset {switch}"):
        _register(group)


@pytest.mark.parametrize(
    ("group", "variables", "message"),
    [
        ("vllm.general_plugins", {"RAGTILE_EXPERT_CACHE": "half"}, "CACHE is not a size.*24GiB"),
        ("vllm.general_plugins", {"RAGTILE_VLLM": "0"}, "which RAGTILE_VLLM=0 turns off"),
        ("sglang.srt.plugins", {}, "no expert cache for SGLang"),
    ],
)
def test_an_expert_cache_is_never_ignored(monkeypatch, group, variables, message):
    for name, value in ({"RAGTILE_EXPERT_CACHE": "24G"} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit if "sglang" in group else ValueError, match=message):
        _register(group)


def test_layer_names_are_abbreviated():
    names = [f"layers.{i}.mlp" for i in (0, 1, 2, 5, 9, 10)] + ["mtp.0.mlp", "experts"]
    assert abbreviate(names) == "layers.{0-2,5,9-10}.mlp, mtp.0.mlp, experts"
