"""`--dry-run`, the model's card, and the manual's table of who reads what."""

import re
from unittest import mock

import huggingface_hub
import pytest
from calibration import model_with_tokenizer, random_text
from checkpoints import contents, convert, run, weight, write_model
from manual import readers_by_the_manual
from ragtile._cli import app
from ragtile.checkpoints import Checkpoint
from sweep import decoded_model, stock_outcome
from tiny_models import tiny_model
from typer.testing import CliRunner


def test_a_dry_run_reads_no_tensor_and_says_what_the_conversion_will(tmp_path):
    tiny_model("granitemoe").save_pretrained(source := tmp_path / "in")
    before = contents(tmp_path)
    with mock.patch.object(Checkpoint, "_read_into", side_effect=AssertionError):
        dry = convert(source, tmp_path / "out", "nvfp4 --dry-run")
    assert contents(tmp_path) == before

    real = convert(source, tmp_path / "out", "nvfp4")
    real = re.sub(r"(?m) +[\d.]+%$|^Largest error.*\n| on (cpu|cuda)(?=\.$)", "", real)
    assert dry == real.replace("Quantized", "Would quantize")
    assert re.search(r"(?m)q_proj.weight .* fp8_128x128$", dry)
    assert "Would quantize 4 of 21 tensors to nvfp4 and 8 to fp8_128x128" in dry
    size = (tmp_path / "out/model.safetensors").stat().st_size
    assert float(re.search(r"Size: .* to (\S+) kB", dry)[1]) == pytest.approx(size / 1000, abs=15)


def test_only_a_dry_run_needs_no_destination(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": weight(4, 32)})
    command = ["quantize", str(source), "--format", "nvfp4"]
    assert "Read by: ragtile" in CliRunner().invoke(app, [*command, "--dry-run"]).stdout
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, "DESTINATION" in result.stderr) == (2, True)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "granitemoe", "gpt_oss", "llama4_text"])
def test_the_manuals_table_is_what_the_report_says_and_transformers_does(tmp_path, kind):
    # With only 128 columns, fp8_1x128 would be one scale for each row.
    model = tiny_model(kind, **{"hidden_size": 256} if kind == "qwen3_moe" else {})
    model.save_pretrained(source := tmp_path / "in")
    table = readers_by_the_manual(kind)
    assert len(table) == 7
    for number, (options, readers) in enumerate(table.items()):
        report = convert(source, out := tmp_path / str(number), options)
        assert f"Read by: {', '.join(['ragtile', *readers])}.\n" in report, options
        if "transformers" in readers:
            assert stock_outcome(decoded_model(type(model), source, out), out).startswith("right")
        else:
            with pytest.raises(ValueError, match="ragtile"):
                type(model).from_pretrained(out)


def test_the_manuals_table_has_comfyuis_formats(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": weight(4, 128)})
    table = readers_by_the_manual("comfyui")
    for options in {*table, *readers_by_the_manual("llama")}:
        report = run(source, tmp_path / "out", f"{options} --target comfyui --dry-run").stdout
        assert ("Read by: ComfyUI" in report) == (table.get(options) == ["ComfyUI"]), options


@pytest.mark.parametrize(
    "card",
    [
        "---\nlicense: mit\n---\n# Café\n\n---\n".encode(),
        "---\r\nlicense: mit\r\n---\r\n# Café\r\n".encode("utf-8-sig"),
        b"---\nlicense: mit\n---",
        b"# Caf\xe9\n",
    ],
)
def test_the_card_gets_one_section_after_its_metadata(tmp_path, card):
    source = write_model(tmp_path / "in", {"a.weight": weight(4, 32), "b.weight": weight(12, 32)})
    (source / "README.md").write_bytes(card)
    convert(source, tmp_path / "first", "mxfp8")
    convert(tmp_path / "first", tmp_path / "out", "nvfp4 --set b*=mxfp4 --method search")

    written = (tmp_path / "out/README.md").read_bytes()
    before, section, after = re.split(rb"<!-- /?ragtile -->", written)
    assert (before + after.lstrip()).strip() == card.strip()
    assert (b"license" in before) == (b"license" in card)
    assert b"DESTINATION --format nvfp4 --set 'b*=mxfp4' --method search\n" in section
    assert b"75.0% of the weights are in mxfp4" in section
    assert b"from_pretrained(" in section
    assert str(tmp_path).encode() not in section
    if card.startswith(b"---"):
        assert huggingface_hub.ModelCard(written.decode()).data.license == "mit"


def test_the_card_keeps_every_format_that_the_weights_were_rounded_to(tmp_path):
    folder = write_model(tmp_path / "in", {"a.weight": weight(4, 32)})
    for format in ("nvfp4", "bf16", "mxfp8", "int4_g32"):
        convert(folder, folder := tmp_path / format, format)
    assert "rounded" not in (tmp_path / "nvfp4/README.md").read_text()
    assert "already been rounded to nvfp4.\n" in (tmp_path / "bf16/README.md").read_text()
    assert "already been rounded to mxfp8, nvfp4.\n" in (folder / "README.md").read_text()


def test_weights_that_are_copied_count_as_neither_searched_nor_calibrated(tmp_path):
    model_with_tokenizer(tmp_path / "in", "llama", num_hidden_layers=1)
    (text := tmp_path / "a.txt").write_text(random_text(200))
    convert(tmp_path / "in", part := tmp_path / "part", "mxfp4 --exclude o_proj")
    report = convert(part, whole := tmp_path / "whole", f"mxfp4 --calibration {text}")
    assert re.search(r"(?m)q_proj.weight .* copied$", report)
    assert re.search(
        "Quantized 1 of .* with the search.*\nCopied 6 tensors.*\n.* 0 of 1 layers", report
    )

    assert "Quantized" not in convert(whole, tmp_path / "again", "mxfp4 --method search")
    result = run(whole, tmp_path / "out", f"mxfp4 --calibration {text}")
    assert "--calibration would change nothing" in result.stderr
