"""Converts tiny models, and checks what ragtile and stock transformers make of the result.

As a script, it covers every architecture that can be built tiny, or else those that are named.
"""

import argparse
import contextlib
import gc
import json
import logging
import multiprocessing
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import ragtile
import torch
import transformers
from checkpoints import marker, run, stored, values, write_json
from fp8_kernels import decoded, fp8_path
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import save_file
from tiny_models import CLASSES, logits, tiny_model, typical_error

FORMATS = ("fp8_128x128", "mxfp8", "mxfp4", "nvfp4")
ADVICE = "ragtile.integrations.transformers.from_pretrained"


def tolerance(format):
    """The fp8 formats also round the activations to FP8, and the others round them to BF16."""
    return 0.15 if format.startswith("fp8") else 0.03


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
    if hasattr(module, f"{own}_scale_inv"):
        return decoded(weight, getattr(module, f"{own}_scale_inv"))
    return values(weight) if isinstance(weight, ragtile.Quantized) else weight


def assert_same_weights(model, expected, rtol):
    """This also covers the parts that text alone does not reach, such as a vision tower."""
    for name, wanted in expected.named_parameters():
        found = held_weight(model, name).cpu()
        ways = [found, found.mT] if found.dim() == 3 else [found]
        ways = [each.to(wanted.dtype) for each in ways if each.shape == wanted.shape]
        assert any(torch.allclose(each, wanted, rtol, 0) for each in ways), f"{name} differs"


def _rounded_to_fp8(_, inputs):
    """Some random models amplify this rounding beyond the tolerance."""
    (x,) = inputs
    rows = ragtile.quantize(x.reshape(-1, x.shape[-1]), "fp8_1x128")
    return values(rows).view(x.shape).to(x.dtype)


def _takes_fp8(layer):
    if isinstance(layer, ragtile.nn.QuantizedLinear):
        return layer.held("weight").format.startswith("fp8")
    # transformers 5.17 leaves the KV cache's scheme on the attention, as that of its "inputs".
    scheme = getattr(layer, "quantization_scheme", None)
    return isinstance(layer, torch.nn.Linear) and getattr(scheme, "input_activations", None)


def assert_runs_as(model, expected, format, rtol=0):
    rounding = [name for name, layer in model.named_modules() if _takes_fp8(layer)]
    with contextlib.ExitStack() as hooks:
        for layer in map(expected.get_submodule, rounding):
            hooks.enter_context(layer.register_forward_pre_hook(_rounded_to_fp8))
        error = typical_error(logits(model), logits(expected))
    assert error < tolerance("fp8" if rounding else format), f"the logits are {error:.1%} off"
    assert_same_weights(model, expected, rtol)


def _first_line(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _check_decoding(expected, folder):
    with fp8_path(keeps_fp8=False):
        model = type(expected).from_pretrained(folder, dtype=torch.bfloat16)
    if any(name.endswith("weight_scale") for name in model.state_dict()):
        with contextlib.suppress(RuntimeError):  # Some models run only in FP32.
            logits(model)  # The first call decodes compressed-tensors' weights, to BF16.
    for buffer in model.buffers():  # compressed-tensors hides these from a cast.
        buffer.data = buffer.data.float() if buffer.is_floating_point() else buffer.data
    assert_runs_as(torch.nn.Module.float(model), expected, "bfloat16", rtol=2**-6)


def _check_gpu_path(expected, folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with fp8_path(keeps_fp8=True):
        model = type(expected).from_pretrained(folder, dtype=torch.float32, device_map=device)
        assert_runs_as(model, expected, "bfloat16", rtol=2**-6)


def _is_fp8(folder):
    return marker(folder)["quant_method"] == "fp8"


def _problems(expected, folder):
    """For each way in which stock transformers loads the folder, how it fails, if it does."""
    checks = {"when decoded": _check_decoding}
    if _is_fp8(folder):
        checks["on the GPU path"] = _check_gpu_path
    problems = dict.fromkeys(checks)
    for path, check_path in checks.items():
        try:
            check_path(expected, folder)
        except Exception as error:
            problems[path] = f"{path}, {_first_line(error)}"
    return problems


def misreading(expected, folder):
    return next(filter(None, _problems(expected, folder).values()), None)


def stock_outcome(expected, folder):
    """Stock transformers must be right, or must raise with advice."""
    config = json.loads((folder / "config.json").read_text())
    if "transformers_weights" not in config:
        problem = misreading(expected, folder)
        assert not problem, f"transformers is wrong, and gives no advice: {problem}"
        is_decoded = _is_fp8(folder) and "dequantize" in marker(folder)
        return "right: decoded on a GPU too" if is_decoded else "right"
    with pytest.raises(ValueError, match=ADVICE):
        type(expected).from_pretrained(folder)
    with tempfile.TemporaryDirectory() as unmarked:
        shutil.copytree(folder, unmarked, dirs_exist_ok=True)
        reason = config.pop("transformers_weights").partition("misread ")[2]
        config["quantization_config"]["dequantize"] = not _is_fp8(folder)
        write_json(Path(unmarked, "config.json"), config)
        problems = _problems(expected, Path(unmarked))
    wrong = {path: problem for path, problem in problems.items() if problem}
    if len(wrong) == len(problems):
        return f"refused: {reason} {wrong}"
    return f"refused, though right {' and '.join(sorted(problems.keys() - wrong))}: {reason}"


def check(model_class, source, converted, options, *, only_stock=False):
    """Returns how stock transformers fared."""
    format, result = options.split()[0], run(source, converted, options)
    if "has nothing to quantize" in result.stderr or "matches no tensor" in result.stderr:
        return "nothing to quantize"
    assert result.exit_code == 0, result.stderr
    assert "Layers were chosen by their names" not in result.stdout
    expected = decoded_model(model_class, source, converted)
    outcome = stock_outcome(expected, converted)
    if only_stock:
        return outcome
    ours = from_pretrained(converted)
    assert type(ours) is model_class
    assert_runs_as(ours, expected, format)
    return outcome


def _saved_tiny(kind, folder):
    """The model's class, or None if it does not work at this size even unquantized."""
    try:
        model = tiny_model(kind)
        model.save_pretrained(folder)
        error = typical_error(logits(type(model).from_pretrained(folder)), logits(model))
    except Exception:
        return None
    return type(model) if error < 1e-4 else None


def _outcomes(arguments, kind):
    """For each of the formats, or none if the architecture cannot be built."""
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    gc.collect()
    gc.freeze()  # transformers collects after each load, which takes longer than the load.
    torch.manual_seed(0)
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in")
        model_class = _saved_tiny(kind, source)
        for number, options in enumerate((arguments.format or FORMATS) if model_class else ()):
            paths = source, Path(folder, str(number))
            try:
                outcomes[options] = check(
                    model_class, *paths, options, only_stock=arguments.only_stock
                )
            except Exception as error:
                outcomes[options] = f"FAILED: {_first_line(error)}"
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=sorted(CLASSES))
    parser.add_argument("--format", action="append", help="with any options after it; repeatable")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--only-stock", action="store_true", help="skip ragtile's own loader")
    arguments = parser.parse_args()
    counts = Counter()
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(partial(_outcomes, arguments), arguments.kinds)
        for kind, outcomes in zip(arguments.kinds, results, strict=True):
            counts["architectures" if outcomes else "architectures not built"] += 1
            for options, outcome in outcomes.items():
                print(kind, options, outcome, flush=True)
                counts[outcome.partition(":")[0]] += 1
    print(f"transformers {transformers.__version__}:", dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
