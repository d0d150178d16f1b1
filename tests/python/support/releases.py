"""Compares values with those that earlier releases stored."""

import hashlib
import json
from pathlib import Path

import ragtile
import torch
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
