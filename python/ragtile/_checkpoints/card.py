"""The section of a model's card that says how it was made and how to load it."""

import re
import shlex

from rich.filesize import decimal

from ragtile._checkpoints.choices import Choices
from ragtile._checkpoints.files import readme
from ragtile._checkpoints.readers.contents import Contents
from ragtile._checkpoints.report import Report
from ragtile._tensor.quantized import Quantized

_EARLIER = "The source had already been rounded to"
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


def _earlier_formats(source: Contents) -> str:
    """Decoding does not undo a rounding, so those that the source's card lists count too."""
    noted = re.search(rf"{_EARLIER} (.+)\.", readme.section_in(source.checkpoint.folder))
    formats = set(noted[1].split(", ") if noted else ())
    for header in source.headers.values():
        if isinstance(header, Quantized):
            formats.add(header.format)
        elif header.is_floating_point() and header.element_size() == 1:
            formats.add(str(header.dtype).removeprefix("torch."))
    return ", ".join(sorted(formats))


def section(report: Report, choices: Choices, source: Contents) -> str:
    """It is for publishing, so it has no local path."""
    command = f"ragtile quantize {source.checkpoint.hub_name or 'SOURCE'} DESTINATION"
    earlier = _earlier_formats(source)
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
        *([f"- {_EARLIER} {earlier}."] if earlier else []),
        *([f"- {report.calibration}"] if report.calibration else []),
        f"- {report.readership}",
    ]
    for reader, recipe in _RECIPES.items():
        lines += ["", recipe] * (reader in report.readers)
    return "\n".join(lines)
