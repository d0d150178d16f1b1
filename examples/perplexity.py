"""Converts a real language model in several ways, and has `ragtile evaluate` score each result.

The scored text is the language reference that comes with Python. By default, other parts of that
reference are the calibration text.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import typer

SCORED = ("objects", "execmodel", "exceptions", "import", "function", "class", "calls", "types")


def ragtile(*arguments: object) -> str:
    command = [sys.executable, "-m", "ragtile", *map(str, arguments)]
    return subprocess.check_output(command, text=True)


def write_texts(scored: Path, others: Path) -> None:
    """Topics repeat one another, so paragraphs of the scored text are left out one by one."""
    text = " ".join(" ".join(topics[name].split()) for name in SCORED)
    parts = (
        " ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    scored.write_text(text, encoding="utf-8")
    others.write_text(" ".join(p for p in dict.fromkeys(parts) if p not in text), encoding="utf-8")


def conversions() -> Iterator[str]:
    for format in ("nvfp4", "mxfp4", "int4_g32", "int4_g32 --asymmetric", "int4_g64 --asymmetric"):
        everywhere = f" --set *={format.split()[0]}"
        for options in (everywhere, "", " --method search", " --calibration FILE --tokens 16384"):
            yield format + options
    yield from ("fp8_128x128", "fp8_1x128", "mxfp8")


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: int = 8192,
    match: str = "",
    calibration: Path | None = None,
    activation_format: str | None = None,
) -> None:
    """Runs the conversions of --model whose options contain the regular expression --match."""
    print(f"{'options':<56}{'MB':>6}{'perplexity':>12}{'KL':>9}")
    for options in filter(re.compile(match).search, conversions()):
        with tempfile.TemporaryDirectory() as scratch:
            out, scored, others = (Path(scratch, name) for name in ("out", "a.txt", "b.txt"))
            write_texts(scored, others)
            words = [calibration or others if word == "FILE" else word for word in options.split()]
            ragtile("quantize", model, out, "--format", *words)
            size = sum(file.stat().st_size for file in out.glob("*.safetensors"))
            scoring = ["--reference", model, "--text", scored, "--tokens", tokens, "--json"]
            if activation_format:
                scoring += ["--activation-format", activation_format]
            found = json.loads(ragtile("evaluate", out, *scoring))
        perplexity, kl = found["perplexity"]["value"], found["kl_divergence"]
        row = f"{options:<56}{size / 1e6:6.0f}{perplexity:12.2f}{kl['value']:9.4f}"
        print(f"{row} ± {kl['error']:.4f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
