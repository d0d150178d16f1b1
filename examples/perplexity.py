"""Converts a real language model by every format and method, and measures what each costs.

Other libraries decode each result, and must find ragtile's values. They misread experts, so ragtile
runs a model that has them. The text is the language reference that comes with Python, and other
parts of it are the calibration text. The ComfyUI files are read only if comfy-kitchen is installed.
With --activations, ragtile itself runs the MXFP4 weights, with BF16 and with FP8 activations.
"""

import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import ragtile
import torch
import transformers
import typer
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle import dequantize
from huggingface_hub import snapshot_download
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

TOPICS = ("objects", "execmodel", "exceptions", "import", "function", "class", "calls", "types")
WINDOW = 512
CALIBRATION_CHARACTERS = 85_000  # about 20,000 tokens
BF16_STEP = 2**-7  # between neighbouring values, as a share of them, at most
EXACT_BINADES = 14  # FP8 holds an MXFP4 block exactly this far below the greatest of its four

Decoder = Callable[[dict[str, Tensor], str, torch.Size], Tensor]


def block_fp8(stored: dict[str, Tensor], name: str, _: torch.Size) -> Tensor:
    blocks = preset_name_to_scheme("FP8_BLOCK", ["Linear"]).weights
    return dequantize(stored[name], stored[f"{name}_scale_inv"], args=blocks)


def comfy_kitchen(stored: dict[str, Tensor], name: str, shape: torch.Size) -> Tensor:
    from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

    layout, scales = "TensorCoreMXFP8Layout", {"scale": stored[f"{name}_scale"]}
    if f"{name}_scale_2" in stored:
        layout = "TensorCoreNVFP4Layout"
        scales = {"scale": stored[f"{name}_scale_2"], "block_scale": stored[f"{name}_scale"]}
    params = get_layout_class(layout).Params(**scales, orig_dtype=torch.float32, orig_shape=shape)
    return QuantizedTensor(stored[name], layout, params).dequantize()


def load_model(folder: Path) -> nn.Module:
    """By the model's own class, since an Auto class would load a converted folder on ragtile."""
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(folder))]
    model, problems = model_class.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True
    )
    if any(problems.values()):
        sys.exit(f"transformers did not load {folder} cleanly: {problems}")
    return model


def decode_into(model: nn.Module, folder: Path, decode: Decoder) -> nn.Module:
    stored = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    for name, weight in model.named_parameters():
        if stored[name].element_size() == 1:
            weight.copy_(decode(stored, name, weight.shape))
    return model


def paragraphs(names: Iterable[str]) -> list[str]:
    return [" ".join(part.split()) for name in names for part in topics[name].split("\n\n")]


def calibration_text(scored: str) -> str:
    """Topics repeat one another, so paragraphs of the scored text are left out one by one."""
    others = (part for part in dict.fromkeys(paragraphs(sorted(topics))) if part not in scored)
    return " ".join(others)[:CALIBRATION_CHARACTERS]


def predictions(model: nn.Module, windows: Tensor) -> list[Tensor]:
    """For each window, the log-probabilities of every token but the first."""
    model(windows[:1, :1])  # compressed-tensors decodes the weights on the first call
    nn.Module.float(model)  # many CPUs are slow in BF16; transformers' own method would refuse
    return [model(window).logits[0, :-1].log_softmax(-1) for window in windows.split(1)]


def perplexity(predicted: list[Tensor], windows: Tensor) -> float:
    return math.exp(fmean(map(nn.functional.nll_loss, predicted, windows[:, 1:])))


def divergence(predicted: list[Tensor], original: list[Tensor]) -> float:
    """The mean KL divergence of a token's distribution from the original's, in nats."""
    each = partial(nn.functional.kl_div, reduction="batchmean", log_target=True)
    return fmean(map(each, predicted, original))


def compare(model: nn.Module, folder: Path) -> str:
    """Exits if a weight of `model` is further from ragtile's than BF16's rounding explains."""
    equal = total = 0
    for name, weight in ragtile.load(folder).items():
        if isinstance(weight, ragtile.Quantized):
            ours, theirs = ragtile.dequantize(weight).float(), model.get_parameter(name)
            if not torch.allclose(theirs, ours, rtol=BF16_STEP, atol=0):
                sys.exit(f"{name} in {folder} decodes to other values than ragtile's")
            equal += int((theirs == ours).sum())
            total += ours.numel()
    return f"{equal / total:.2%} of {total / 1e6:.1f}M"


def print_row(label: str, folder: Path, score: float, kl: float, notes: str = "") -> None:
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(f"{label:<44}{size / 1e6:6.0f}{score:12.2f}{kl:8.4f}  {notes}", flush=True)


def print_exponent_range(model: nn.Module) -> None:
    counts = torch.zeros(256, dtype=torch.int64)
    for name, exponents in model.state_dict().items():
        if name.endswith("_scales"):
            for blocks in exponents.split(4, -1):
                counts += (blocks.amax(-1, keepdim=True) - blocks).flatten().bincount(minlength=256)
    below, total = int(counts[EXACT_BINADES + 1 :].sum()), int(counts.sum())
    widest = int(counts.nonzero().max())
    print(
        f"{below:,} of {total:,} MX blocks ({below / total:.4%}) are more than {EXACT_BINADES} "
        f"binades below the greatest of their four. The widest gap is {widest}."
    )


def compare_activations(source: Path, windows: Tensor) -> None:
    score = perplexity(predictions(load_model(source), windows), windows)
    print(f"{'unquantized':<19}{score:8.2f}", flush=True)
    for option in (None, "fp8_1x128"):
        model = from_pretrained(source, format="mxfp4", activation_format=option)
        score = perplexity(predictions(model, windows), windows)
        print(f"mxfp4 by {option or 'bf16':<10}{score:8.2f}", flush=True)
    print_exponent_range(model)


def conversions(model: nn.Module) -> dict[str, tuple[str, Decoder | None]]:
    """The options of each, with the library that reads its result."""
    methods = ("", " --method search", " --calibration FILE")
    integers = [f"int4_g{size}{zeros}" for size in (32, 64, 128) for zeros in ("", " --asymmetric")]
    options = [format + method for format in ("nvfp4", "mxfp4", *integers) for method in methods]
    options += ["fp8_128x128", "fp8_1x128", "mxfp8"]
    if any("experts" in name for name, _ in model.named_parameters()):
        return dict.fromkeys(options, ("ragtile", None))
    runs: dict[str, tuple[str, Decoder | None]] = dict.fromkeys(options, ("transformers", None))
    layers = (module for module in model.modules() if isinstance(module, nn.Linear))
    if any(size % 128 for layer in layers for size in layer.weight.shape):
        # On the CPU, transformers cannot decode the partial blocks that this convention allows.
        runs["fp8_128x128"] = "compressed-tensors", block_fp8
    if find_spec("comfy_kitchen"):
        for start in ("mxfp8", "nvfp4", "nvfp4 --method search"):
            runs[f"{start} --target comfyui"] = "comfy-kitchen", comfy_kitchen
    return runs


def convert(source: Path, folder: Path, options: str, text: Path) -> None:
    words = [text if word == "FILE" else word for word in options.split()]
    command = [sys.executable, "-m", "ragtile", "quantize", source, folder, "--format", *words]
    report = subprocess.check_output(command, text=True)
    for line in re.findall("^Calibrated .*", report, re.MULTILINE):
        print(line, file=sys.stderr)


def compare_conversions(source: Path, windows: Tensor, match: str, text: Path) -> None:
    model = load_model(source)
    runs, original = conversions(model), predictions(model, windows)
    print(f"{'format':<44}{'MB':>6}{'perplexity':>12}{'KL':>8}  {'read by':<20}same as ragtile's")
    print_row("bf16", source, perplexity(original, windows), 0)
    for options in filter(re.compile(match).search, runs):
        reader, decode = runs[options]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            convert(source, folder, options, text)
            if decode:
                model = decode_into(load_model(source), folder, decode)
            else:
                model = from_pretrained(folder) if reader == "ragtile" else load_model(folder)
            predicted = predictions(model, windows)
            scores = perplexity(predicted, windows), divergence(predicted, original)
            equal = "" if reader == "ragtile" else compare(model, folder)
            print_row(options, folder, *scores, f"{reader:<20}{equal}")
            del model, predicted


@torch.no_grad()
def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: int = 8192,
    match: str = "",
    calibration: Path | None = None,
    activations: bool = False,
) -> None:
    """Downloads --model unless it is a folder, and scores --tokens in windows of 512.

    It runs the conversions whose options contain the regular expression --match. --calibration
    names a text file to calibrate on.
    """
    transformers.logging.disable_progress_bar()
    source = Path(model)
    if not source.is_dir():
        source = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    text = " ".join(" ".join(topics[topic].split()) for topic in TOPICS)
    ids = AutoTokenizer.from_pretrained(source)(text, verbose=False).input_ids[:tokens]
    windows = torch.tensor(ids).unfold(0, min(WINDOW, len(ids)), WINDOW)

    print(f"{model}, {windows.numel()} tokens")
    if activations:
        compare_activations(source, windows)
        return
    with tempfile.TemporaryDirectory() as scratch:
        default = Path(scratch, "calibration.txt")
        default.write_text(calibration_text(text), encoding="utf-8")
        compare_conversions(source, windows, match, calibration or default)


if __name__ == "__main__":
    typer.run(main)
