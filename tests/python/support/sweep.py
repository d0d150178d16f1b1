"""Converts tiny models, and checks what ragtile and stock transformers make of the result.

As a script, it covers every architecture that can be built tiny, or else those that are named.
"""

import contextlib
import logging
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import ragtile
import torch
import transformers
from checkpoints import run, stored, values
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import save_file
from tiny_models import CLASSES, logits, tiny_model, typical_error

FORMATS = ("fp8_128x128", "mxfp8", "mxfp4", "nvfp4")


def tolerance(format):
    """Block FP8 also rounds the activations to FP8, and the other formats round them to BF16."""
    return 0.15 if format == "fp8_128x128" else 0.03


def _restacked(weights, name):
    experts, _, stack = name.rpartition(".")
    layers = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    count = sum(key.startswith(experts + ".") and key.endswith(".weight") for key in weights) // 3
    each = ([weights[f"{experts}.{e}.{layer}.weight"] for layer in layers] for e in range(count))
    return torch.stack([torch.cat(parts) for parts in each])


def decoded_model(model_class, source, converted):
    """The source with each weight replaced by its decoded values, loaded by transformers alone."""
    weights = {
        name: values(weight) if isinstance(weight, ragtile.Quantized) else weight
        for name, weight in ragtile.load(converted).items()
    }
    tensors = {}
    for name, original in stored(source).items():
        weight = weights[name] if name in weights else _restacked(weights, name)
        if weight.dim() == 3:  # A stack may have been turned, and a square one does not show it.
            fitting = [each for each in (weight, weight.mT) if each.shape == original.shape]
            weight = min(fitting, key=lambda each: (each - original).norm())
        tensors[name] = weight.to(original.dtype).contiguous()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(source / "config.json", folder)
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        return model_class.from_pretrained(folder)


def held_weight(model, name):
    layer, _, own = name.rpartition(".")
    module = model.get_submodule(layer)
    if type(module).__name__ == "SequentialLlama4TextExperts":
        return _restacked(dict(model.named_parameters()), name)
    if own == "gate_up_proj" and hasattr(module, "gate_proj_data"):
        return torch.cat([values(module.gate_proj), values(module.up_proj)], 1)
    weight = getattr(module, own)
    return values(weight) if isinstance(weight, ragtile.Quantized) else weight


def assert_same_weights(model, expected, rtol):
    """This also covers the parts that text alone does not reach, such as a vision tower."""
    for name, wanted in expected.named_parameters():
        found = held_weight(model, name).cpu()
        ways = [found, found.mT] if found.dim() == 3 else [found]
        ways = [each.to(wanted.dtype) for each in ways if each.shape == wanted.shape]
        assert any(torch.allclose(each, wanted, rtol, 0) for each in ways), f"{name} differs"


def assert_runs_as(model, expected, format, rtol=0):
    error = typical_error(logits(model), logits(expected))
    assert error < tolerance(format), f"the logits are {error:.1%} off"
    assert_same_weights(model, expected, rtol)


def misreading(expected, folder, format):
    """How stock transformers fails on the folder, if it does."""
    try:
        model = type(expected).from_pretrained(folder, dtype=torch.bfloat16)
        with contextlib.suppress(RuntimeError):  # Some models run only in FP32.
            logits(model)  # The first call decodes compressed-tensors' weights, to BF16.
        for buffer in model.buffers():  # compressed-tensors hides these from a cast.
            buffer.data = buffer.data.float() if buffer.is_floating_point() else buffer.data
        assert_runs_as(torch.nn.Module.float(model), expected, format, rtol=2**-6)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


def _rounded_to_fp8(_, inputs):
    """Some random models amplify this rounding beyond the tolerance."""
    (x,) = inputs
    return values(ragtile.quantize(x.reshape(-1, x.shape[-1]), "fp8_1x128")).view(x.shape)


def check(model_class, source, converted, options):
    """Returns how stock transformers fared. It may be wrong only if the report says so."""
    format, result = options.split()[0], run(source, converted, options)
    if "has nothing to quantize" in result.stderr:
        return "nothing to quantize"
    assert result.exit_code == 0, result.stderr
    assert "by their names alone" not in result.stdout
    expected = decoded_model(model_class, source, converted)
    ours = from_pretrained(converted)
    assert type(ours) is model_class
    problem = misreading(expected, converted, format)
    for name, layer in ours.named_modules() if format == "fp8_128x128" else ():
        if isinstance(layer, ragtile.nn.QuantizedLinear):
            expected.get_submodule(name).register_forward_pre_hook(_rounded_to_fp8)
    assert_runs_as(ours, expected, format)
    is_warned = "\nwarning: transformers " in result.stdout
    assert is_warned or not problem, f"transformers is wrong with no warning: {problem}"
    if problem:
        return f"wrong, and warned: {problem}"
    return "right, but warned" if is_warned else "right"


def _saved_tiny(kind, folder):
    """The model's class, or None if it does not work at this size even unquantized."""
    try:
        model = tiny_model(kind)
        model.save_pretrained(folder)
        error = typical_error(logits(type(model).from_pretrained(folder)), logits(model))
    except Exception:
        return None
    return type(model) if error < 1e-4 else None


def main(kinds):
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for kind in kinds or sorted(CLASSES):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            model_class = _saved_tiny(kind, Path(folder, "in"))
            counts["architectures" if model_class else "architectures not built"] += 1
            for format in FORMATS if model_class else ():
                try:
                    outcome = check(model_class, Path(folder, "in"), Path(folder, format), format)
                except Exception as error:
                    outcome = f"FAILED: {type(error).__name__}: {error}".splitlines()[0]
                print(kind, format, outcome, flush=True)
                counts[outcome.partition(":")[0]] += 1
    print(f"transformers {transformers.__version__}:", dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
