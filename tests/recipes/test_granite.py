"""Runs the manual's recipes, as they are written, on a real model from the hub."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).parents[2]
PRINT_PEAK = "\nimport resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)"


def recipe(page, containing):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)


def run(command, folder):
    on_one_core = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.check_output(command, cwd=folder, env=on_one_core, text=True)


def assert_answers_in_two_gigabytes(code, folder):
    *answer, peak = run([sys.executable, "-c", code + PRINT_PEAK], folder).splitlines()
    print(*answer, f"Peak resident size: {int(peak) / 1e9:.2f} GB", sep="\n")
    assert "Paris" in answer[0]
    assert int(peak) < 2e9


def test_the_readme_goes_from_a_hub_name_to_an_answer(tmp_path):
    assert_answers_in_two_gigabytes(recipe("README.md", "from_pretrained"), tmp_path)


def test_the_converted_model_is_small_and_answers(tmp_path):
    run(recipe("docs/models.md", "granite").split(), tmp_path)
    assert sum(file.stat().st_size for file in (tmp_path / "granite-nvfp4").iterdir()) < 0.9e9
    ask = recipe("README.md", "from_pretrained").replace(
        'from_pretrained(name, format="nvfp4")', "model"
    )
    assert_answers_in_two_gigabytes(recipe("docs/models.md", "device_map") + ask, tmp_path)


def test_eight_bits_beside_the_experts_halve_the_loss(tmp_path):
    (tmp_path / "scored.txt").write_text(" ".join(topics["types"].split()), encoding="utf-8")
    divergences, sizes = [], []
    for options in (["--set", "*=nvfp4"], []):
        run([*recipe("docs/models.md", "granite").split(), *options], tmp_path)
        table = run(recipe("docs/models.md", "scored.txt").split(), tmp_path)
        print(table)
        divergences.append(float(re.search(r"in nats +(\S+)", table)[1]))
        sizes.append((tmp_path / "granite-nvfp4/model.safetensors").stat().st_size)
        shutil.rmtree(tmp_path / "granite-nvfp4")
    assert divergences[1] < 0.6 * divergences[0]
    assert sizes[1] < 1.06 * sizes[0]


def test_calibration_takes_under_two_gigabytes(tmp_path):
    (tmp_path / "text.txt").write_text(topics["specialnames"], encoding="utf-8")
    _, *words = recipe("docs/models.md", "granite").split()
    words += ["--calibration", "text.txt", "--tokens", "4096"]
    code = f"from ragtile._cli import app; app({words}, standalone_mode=False)"
    *report, peak = run([sys.executable, "-c", code + PRINT_PEAK], tmp_path).splitlines()
    print(f"Peak resident size: {int(peak) / 1e9:.2f} GB")
    assert any(line.startswith("Calibrated on 4,096 tokens") for line in report)
    assert int(peak) < 2e9


def test_qlora_lowers_a_held_out_loss_in_under_half_the_memory(tmp_path):
    command = [sys.executable, ROOT / "examples" / "qlora.py", "--steps", "2", "--held-out", "4"]
    *_, memory, losses = run(command, tmp_path).splitlines()
    print(memory, losses, sep="\n")
    before, after = map(float, re.findall(r"\d\.\d+", losses))
    assert after < before - 0.05
    assert int(re.search(r"(\d+)% of BF16", memory)[1]) < 50
    assert (tmp_path / "qlora-adapter" / "adapter_model.safetensors").exists()


def test_both_models_are_timed_by_the_token(tmp_path):
    few = ["--rounds", "1", "--prompt-tokens", "8", "--steps", "2"]
    report = run([sys.executable, ROOT / "examples" / "token_times.py", *few], tmp_path)
    times = dict(re.findall(r"^(.+): prefill .* decoding (\S+) ms", report, re.MULTILINE))
    assert list(times) == ["stock BF16", "ragtile nvfp4"]
    assert all(float(time) > 0 for time in times.values())


def test_a_calibrated_model_answers(tmp_path):
    (tmp_path / "calibration.txt").write_text(topics["objects"], encoding="utf-8")
    report = run(recipe("docs/models.md", "calibration.txt").split(), tmp_path)
    assert "0 of 210 layers saw fewer than 64 tokens" in report
    ask = recipe("README.md", "from_pretrained").replace(', format="nvfp4"', "")
    assert_answers_in_two_gigabytes(re.sub(r"ibm-granite/[\w.-]+", "smollm2-nvfp4", ask), tmp_path)


def test_the_expert_cache_does_as_well_as_an_lru_on_real_routing(tmp_path):
    _, script, *options = recipe("docs/offloading.md", "hit-rate.png").split()
    table = run([sys.executable, ROOT / script, *options, "--tokens", "12"], tmp_path)
    print(table)
    rates = [tuple(map(float, row)) for row in re.findall(r"(\S+)% +(\S+)%$", table, re.MULTILINE)]
    assert len(rates) == 12
    assert all(ours >= lru - 0.5 for ours, lru in rates)  # 48 tokens leave that much to chance
    assert (tmp_path / "hit-rate.png").exists()
