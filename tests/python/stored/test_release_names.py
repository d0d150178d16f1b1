"""Every public name, argument, flag and JSON key of release 0.1 is still there.

More may be added. The C symbols are checked by tests/release_0_1/run-caller.
"""

import pytest
from releases import (
    describe_bench_json,
    describe_flags,
    describe_module,
    parse_command_line,
    read_json,
)

PYTHON_NAMES = read_json("python_names.json")
COMMANDS = read_json("commands.json")
BENCH_KEYS = read_json("bench_keys.json")


def positional(signature):
    return [name for name, (kind, _) in signature.items() if kind != "KEYWORD_ONLY"]


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in PYTHON_NAMES for name in PYTHON_NAMES[module]]
)
def test_a_public_name_takes_the_same_calls(module, name):
    if module.endswith("comfy_kitchen"):
        pytest.importorskip("comfy_kitchen")
    released, current = PYTHON_NAMES[module][name], describe_module(module)[name]
    if released is None:
        assert current is None
        return
    assert positional(current)[: len(positional(released))] == positional(released)
    for parameter, (kind, default) in released.items():
        current_kind, current_default = current[parameter]
        assert current_kind in (kind, "POSITIONAL_OR_KEYWORD"), parameter
        assert default in (current_default, "required"), parameter
    for parameter in current.keys() - released.keys():
        kind, default = current[parameter]
        assert default != "required" or kind.startswith("VAR_"), parameter


@pytest.mark.parametrize("command", COMMANDS["flags"])
def test_a_command_has_the_same_flags_and_defaults(command):
    current = describe_flags()[command]
    for flag, default in COMMANDS["flags"][command].items():
        assert default in (current[flag], "required"), flag


@pytest.mark.parametrize("line", COMMANDS["lines"])
def test_a_command_line_parses_to_the_same_values(line):
    assert set(COMMANDS["lines"][line]) <= set(parse_command_line(line))


@pytest.mark.parametrize("options", BENCH_KEYS)
def test_bench_prints_the_same_json_keys(options):
    assert set(BENCH_KEYS[options]) <= set(describe_bench_json(options))
