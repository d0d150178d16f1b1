"""Describes values and public names in a form that can be compared between releases."""

import hashlib
import importlib
import inspect
import json
from pathlib import Path

import ragtile
import torch
import typer
from operands import assert_rows_close
from ragtile._cli import app
from typer.testing import CliRunner

WRITTEN_BY_0_1 = Path(__file__).parents[2] / "release_0_1/files"
WRITTEN_BY_0_2 = Path(__file__).parents[2] / "release_0_2/files"


def read_json(name, folder=WRITTEN_BY_0_1):
    return json.loads((folder / name).read_text())


def assert_gives_stored_output(call, case, gpu_share=0.02):
    """A CPU computed the stored output. A GPU rounds differently, which flips some FP8 codes."""
    output, stored = call(*case["inputs"]), case["output"]
    assert (output.shape, output.dtype) == (stored.shape, stored.dtype)
    share = 0.004 if stored.is_cpu else gpu_share
    assert_rows_close(output.detach().reshape(1, -1), stored.double().reshape(1, -1), share)


def blank_expert_parallel(case, **placement):
    """A module of the stored shapes and encoding, whose weights are all zero."""
    rows = 18 if case["options"].get("gated", True) else 9
    shapes = [(2, rows, 33), (2, 33, 9), (2, rows), (2, 33)]
    gate_up, down, gate_up_bias, down_bias = map(case["output"].new_zeros, shapes)
    if case["encoding"]:
        gate_up, down = (ragtile.quantize(each, **case["encoding"]) for each in (gate_up, down))
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return ragtile.nn.ExpertParallel(gate_up, down, **biases, **case["options"], **placement)


def run_command(*arguments):
    """Returns what the command printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def describe_value(value):
    """The encoding, the shape and a digest of the values, which every device decodes exactly."""
    if isinstance(value, ragtile.Quantized):
        encoding = f"{value.format} {value.scale_layout} {value.nibble_order}"
        values = ragtile.dequantize(value, torch.float32)
    else:
        encoding, values = str(value.dtype), value.float()
    digest = hashlib.sha256(values.cpu().numpy().tobytes()).hexdigest()[:16]
    return f"{encoding} {list(value.shape)} {digest}"


def describe_values(values, device="cpu"):
    return {name: describe_value(value.to(device)) for name, value in values.items()}


def describe_signature(function):
    """Maps each parameter to its kind and its default, in order."""
    return {
        name: [parameter.kind.name, "required"]
        if parameter.default is parameter.empty
        else [parameter.kind.name, repr(parameter.default)]
        for name, parameter in inspect.signature(function).parameters.items()
    }


def describe_module(module_name):
    """Maps each public name and class member to its signature, or to None if it is not callable."""
    module = importlib.import_module(module_name)
    values = {name: getattr(module, name) for name in module.__all__}
    for name, value in list(values.items()):
        for base in getattr(value, "__mro__", ()):
            if base.__module__.startswith("ragtile"):
                members = [member for member in vars(base) if not member.startswith("_")]
                values |= {f"{name}.{member}": getattr(value, member) for member in members}
    return {name: describe_signature(v) if callable(v) else None for name, v in values.items()}


def describe_flags():
    """Maps each command's flags to their defaults."""
    return {
        name: {
            flag: "required" if option.required else str(option.default)
            for option in command.params
            for flag in option.opts
            if flag.startswith("-")
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def parse_command_line(line):
    """Returns the values that the command would run with. A line that it refuses raises."""
    name, *arguments = line.split()
    values = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    lists = (value if isinstance(value, list | tuple) else [value] for value in values.values())
    return sorted(str(item) for items in lists for item in items if item)


def key_paths(value, path):
    """Yields the path to each value in a JSON document, with that value's type."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from key_paths(item, f"{path}/{key}")
    if value is not None:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"


def describe_bench_json(options):
    report = json.loads(run_command("bench", "--json", "--device", "cpu", *options.split()))
    # Which peers are listed depends on what is installed and on what has been imported.
    for peer in ("comfy_kitchen", "deep_gemm"):
        report["machine"].pop(peer, None)
    for row in report["rows"]:
        row["unavailable"].clear()
    report["rows"] = {f"{row['name']} ({row['job']})": row for row in report["rows"]}
    return sorted(key_paths(report, ""))
