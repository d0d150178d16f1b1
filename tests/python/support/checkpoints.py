"""Small checkpoints on disk, and the command that converts them."""

import json

import ragtile
import torch
from ragtile._checkpoints import pieces
from ragtile._cli import app
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

FORMATS = ["fp8_128x128", "fp8_1x128", "mxfp8", "mxfp4", "nvfp4"]
INDEX = "model.safetensors.index.json"


def weight(*shape, scale=1.0):
    """Rows of different sizes, so that a scale in the wrong place shows."""
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1).add(0.1) * scale).bfloat16()


def write_json(path, content):
    path.write_text(json.dumps(content))


def write_model(folder, *shards, config=None):
    folder.mkdir(parents=True)
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    if len(shards) == 1:
        names = ["model.safetensors"]
    else:
        weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        write_json(folder / INDEX, {"weight_map": weight_map})
    for name, shard in zip(names, shards, strict=True):
        save_file({key: tensor.contiguous() for key, tensor in shard.items()}, folder / name)
    write_json(folder / "config.json", config or {"model_type": "llama"})
    return folder


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def marker(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def contents(folder):
    paths = folder.rglob("*")
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def run(source, destination, options):
    arguments = ["quantize", str(source), str(destination), "--format", *options.split()]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def convert(source, destination, options):
    """Returns the report."""
    result = run(source, destination, options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def limit_pieces(monkeypatch, elements):
    """Tiny weights are then split as large ones are."""
    monkeypatch.setattr(pieces, "_PIECE_ELEMENTS", dict.fromkeys(("cpu", "cuda"), elements))


def quantized_names(tensors):
    return {name for name, value in tensors.items() if isinstance(value, ragtile.Quantized)}


def values(q):
    return ragtile.dequantize(q, torch.float32)


def assert_same_bytes(actual, expected):
    assert actual.shape == expected.shape
    assert torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (actual, expected)))
