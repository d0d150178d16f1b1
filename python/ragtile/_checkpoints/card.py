"""The section of a model's card that says how it was made and how to load it."""

import shlex

from rich.filesize import decimal

from ragtile._checkpoints.choices import Choices
from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.report import Report

_ON_RAGTILE = """```python
from ragtile.integrations.transformers import from_pretrained

model = from_pretrained("path/to/this/model", device_map="auto")
```"""
_RECIPES = {"ragtile": _ON_RAGTILE, "vLLM": "```sh\nvllm serve path/to/this/model\n```"}


def _options(choices: Choices, is_calibrated: bool) -> str:
    words = ["--format", choices.format]
    for pattern, format in choices.formats.items():
        words += ["--set", f"{pattern}={format}"]
    for option, given in (("--include", choices.include), ("--exclude", choices.exclude)):
        words += [word for pattern in given for word in (option, pattern)]
    words += ["--asymmetric"] * (not choices.symmetric)
    if is_calibrated:
        words += ["--calibration", "TEXT"]
    elif choices.method != "nearest":
        words += ["--method", choices.method]
    return shlex.join(words)


def section(report: Report, choices: Choices, source: Checkpoint) -> str:
    """It is for publishing, so it has no local path."""
    command = f"ragtile quantize {source.hub_name or 'SOURCE'} DESTINATION"
    lines = [
        "## How this model was converted",
        "",
        "The rest of this card, if there is any, describes the model that it was made from.",
        "",
        "```sh",
        f"{command} {_options(choices, bool(report.calibration))}",
        "```",
        "",
        *(f"- {share:.1%} of the weights are in {own}." for own, share in report.shares().items()),
        f"- They take {decimal(report.size)}, and took {decimal(report.source_size)}.",
        *([f"- {report.calibration}"] if report.calibration else []),
        f"- {report.readership}",
    ]
    for reader, recipe in _RECIPES.items():
        lines += ["", recipe] * (reader in report.readers)
    return "\n".join(lines)
