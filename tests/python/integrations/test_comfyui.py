"""Against the real ComfyUI, on the CPU."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy
import pytest
import ragtile
from checkpoints import convert, quantized_names, run, values
from comfyui_architectures import ARCHITECTURES, FLUX, unet
from comfyui_process import running_comfyui
from ragtile._checkpoints.readers.comfyui import padded_data_shape
from ragtile._checkpoints.writers import comfyui as writer
from ragtile._checkpoints.writers import comfyui_layers
from safetensors.torch import load_file, save_file

# The converter's formats, and ComfyUI's names for them.
FORMATS = {"nvfp4": "nvfp4", "mxfp8": "mxfp8", "fp8": "float8_e4m3fn"}
CHECKPOINT_PREFIX = "model.diffusion_model."


class Tiny(NamedTuple):
    options: dict
    prefix: str
    latent_shape: tuple[int, ...]
    text_width: int
    pooled_width: int

    def inputs(self):
        return bool(self.prefix), self.latent_shape, self.text_width, self.pooled_width


# The odd widths would be padded. KOALA is the member of the SDXL family with the fewest blocks.
TINY = {
    "Flux": Tiny(
        FLUX
        | {"hidden_size": 128, "num_heads": 1, "depth": 2, "depth_single_blocks": 2}
        | {"context_in_dim": 72, "vec_in_dim": 40},
        "",
        (1, 16, 8, 8),
        72,
        40,
    ),
    "WAN21_T2V": Tiny(
        {"dim": 128, "ffn_dim": 200, "num_heads": 1, "num_layers": 2},
        "",
        (1, 16, 2, 8, 8),
        4096,
        1,
    ),
    "KOALA_700M": Tiny(
        unet([0, 2, 5], [1, 1, 1], num_classes="sequential")
        | {"num_res_blocks": [1, 1, 1], "transformer_depth": [0, 2, 5]}
        | {"transformer_depth_output": [0, 0, 0, 0, 1, 1], "transformer_depth_middle": -2},
        CHECKPOINT_PREFIX,
        (1, 4, 8, 8),
        2048,
        1280,
    ),
}


@pytest.fixture(scope="module")
def comfyui():
    with running_comfyui() as call:
        yield call


@pytest.fixture(scope="module")
def original(comfyui, tmp_path_factory):
    """Gives a tiny model's file, and its samples."""

    @cache
    def make(name):
        path, tiny = tmp_path_factory.mktemp(name) / "model.safetensors", TINY[name]
        comfyui("save_random_model", name, tiny.options, path, tiny.prefix)
        return path, comfyui("sample", path, *tiny.inputs())[0]

    return make


def distance(actual, expected):
    return numpy.linalg.norm(actual - expected) / numpy.linalg.norm(expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", TINY)
def test_samples_are_those_of_the_decoded_weights(comfyui, original, tmp_path, name, format):
    (source, unquantized), tiny = original(name), TINY[name]
    result, decoded = tmp_path / "result.safetensors", tmp_path / "decoded.safetensors"
    convert(source, result, f"{format} --target comfyui")
    tensors = ragtile.load(result)
    quantized = quantized_names(tensors)
    save_file(tensors | {key: values(tensors[key]).contiguous() for key in quantized}, decoded)

    samples, kind, formats = comfyui("sample", result, *tiny.inputs())
    expected, *_ = comfyui("sample", decoded, *tiny.inputs())

    assert kind == name
    assert formats == {key.removeprefix(tiny.prefix): FORMATS[format] for key in quantized}
    assert distance(samples, expected) < 1e-5
    assert 1e-3 < distance(samples, unquantized) < 0.2


def test_the_node_says_that_it_is_active_and_decodes(comfyui, original, tmp_path):
    result, inputs = tmp_path / "result.safetensors", TINY["Flux"].inputs()
    convert(original("Flux")[0], result, "nvfp4 --target comfyui")
    expected, _, formats = comfyui("sample", result, *inputs)
    node = Path(__file__).parents[3] / "examples/comfyui_node"

    log, samples, calls = comfyui("sample_with_node", node, result, *inputs)

    assert any(line.startswith(f"ragtile {ragtile.__version__} is active") for line in log)
    assert calls == 2 * len(formats)  # once a step
    assert distance(samples, expected) < 1e-5


def test_diffusers_names_work_only_unquantized_and_are_refused(comfyui, original, tmp_path):
    (source, unquantized), tiny = original("Flux"), TINY["Flux"]
    tensors, renamed = load_file(source), {}
    for theirs, (ours, rows) in comfyui("flux_names_in_diffusers", tiny.options).items():
        if ours in tensors:
            renamed[theirs] = (tensors[ours].narrow(*rows) if rows else tensors[ours]).clone()
    for key in ("norm_out.linear.weight", "norm_out.linear.bias"):  # Scale comes before shift.
        renamed[key] = renamed[key].roll(len(renamed[key]) // 2, 0)
    source, result = tmp_path / "source.safetensors", tmp_path / "result.safetensors"
    save_file(renamed, source)

    assert distance(comfyui("sample", source, *tiny.inputs())[0], unquantized) < 1e-5
    assert "diffusers' tensor names" in run(source, result, "mxfp8 --target comfyui").stderr


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_is_detected_as_before(comfyui, name):
    shapes, linear = comfyui("describe", name, ARCHITECTURES[name])
    detected = comfyui("detect", shapes)
    assert detected is not None
    writer.check(shapes)

    for format in FORMATS:
        quantized = shapes.keys() - writer.obstacles(shapes, format).keys()
        assert quantized <= linear
        if format == "fp8":
            assert all("embed" in key for key in linear - quantized)
        else:
            stored = {key: padded_data_shape(shapes[key], format) for key in quantized}
            assert comfyui("detect", shapes | stored) == detected

    # Few of these sizes need padding, so pretend that all the rows do.
    stored = {key: (2 * shapes[key][0], shapes[key][1]) for key in linear}
    for key in comfyui_layers.misdetected(shapes, stored):
        del stored[key]
    assert comfyui("detect", shapes | stored) == detected
