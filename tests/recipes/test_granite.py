"""Runs the manual's recipes, as they are written, on a real model from the hub."""

import os
import re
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


def test_qlora_lowers_a_held_out_loss_in_under_half_the_memory(tmp_path):
    command = [sys.executable, ROOT / "examples" / "qlora.py", "--steps", "2", "--held-out", "4"]
    *_, memory, losses = run(command, tmp_path).splitlines()
    print(memory, losses, sep="\n")
    before, after = map(float, re.findall(r"\d\.\d+", losses))
    assert after < before - 0.05
    assert int(re.search(r"(\d+)% of BF16", memory)[1]) < 50
    assert (tmp_path / "qlora-adapter" / "adapter_model.safetensors").exists()


def test_a_calibrated_model_answers(tmp_path):
    (tmp_path / "calibration.txt").write_text(topics["objects"], encoding="utf-8")
    report = run(recipe("docs/models.md", "calibration.txt").split(), tmp_path)
    assert "0 of 210 layers saw fewer than 64 tokens" in report
    ask = recipe("README.md", "from_pretrained").replace(', format="nvfp4"', "")
    assert_answers_in_two_gigabytes(re.sub(r"ibm-granite/[\w.-]+", "smollm2-nvfp4", ask), tmp_path)
