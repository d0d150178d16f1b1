"""Small weights are quantized together, and large ones in parts. Neither may show in the result."""

import resource

import pytest
import torch
from checkpoints import (
    assert_same_bytes,
    contents,
    convert,
    limit_pieces,
    run,
    weight,
    write_model,
)
from ragtile.integrations.transformers import from_pretrained
from tiny_models import tiny_model

OPTIONS = ["nvfp4", "mxfp4 --method search", "int4_g32", "fp8_128x128"]
# Blocks of rows, a few whole matrices, and all of them.
ELEMENTS = [1, 100_000, 1 << 24]


@pytest.fixture(params=["qwen3_moe", "granitemoe", "gpt_oss"])
def source(request, tmp_path):
    tiny_model(request.param).bfloat16().save_pretrained(tmp_path / "in")
    return tmp_path / "in"


@pytest.mark.parametrize("options", OPTIONS)
def test_files_and_reports_do_not_depend_on_the_pieces(source, monkeypatch, device, options):
    monkeypatch.setattr("ragtile._cli.common.runs_on_gpu", lambda: device.type == "cuda")
    results = []
    for elements in ELEMENTS:
        limit_pieces(monkeypatch, elements)
        out = source.with_name(f"out-{elements}")
        report = convert(source, out, options).replace(out.name, "out")
        results.append((report, contents(out)))
    assert results[1:] == results[:-1]


@pytest.mark.parametrize("format", ["nvfp4", "int4_g32", "fp8_128x128"])
@pytest.mark.parametrize("elements", ELEMENTS)
def test_loading_gives_what_converting_does(source, monkeypatch, device, format, elements):
    convert(source, source.with_name("out"), format)
    expected = from_pretrained(source.with_name("out")).state_dict()
    limit_pieces(monkeypatch, elements)
    for folder, options in ((source, {"format": format}), (source.with_name("out"), {})):
        actual = from_pretrained(folder, device_map=device.type, **options).state_dict()
        assert actual.keys() == expected.keys()
        for name, tensor in actual.items():
            assert_same_bytes(tensor.cpu(), expected[name])


def test_the_bad_weight_among_many_is_named(tmp_path):
    tensors = {f"layers.{number}.weight": weight(8, 32) for number in range(9)}
    tensors["layers.5.weight"][3, 7] = torch.nan
    result = run(write_model(tmp_path / "in", tensors), tmp_path / "out", "nvfp4")
    assert "layers.5.weight holds a NaN or an infinity" in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_failed_write_in_the_background_fails_the_conversion(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": weight(1024, 1024)})
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        result = run(source, tmp_path / "out", "mxfp8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in result.stderr
    assert contents(tmp_path) == before
