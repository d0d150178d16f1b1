"""The GPUs that a build claims must be those that it has kernels for."""

import re
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "cmake/architectures.cmake"
LISTS = ("hopper", "portable", "exact", "real", "virtual")


def configure(architectures, folder):
    prints = "".join(f'message("${{{name}_architectures}}")\n' for name in LISTS)
    (folder / "print.cmake").write_text(f'include("{SCRIPT}")\n{prints}')
    command = ["cmake", f"-DRAGTILE_CUDA_ARCHITECTURES={architectures}", "-P", "print.cmake"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("architectures", "lists"),
    [
        ("80-real;90-real;120", ["90a-real", "80-real;120", "", "80,90,120", "120"]),
        ("89-virtual", ["", "89-virtual", "", "", "89"]),
        ("90-real", ["90a-real", "", "", "90", ""]),
        ("90", ["90a-real", "90-virtual", "", "90", "90"]),
        ("90a", ["90a-real", "", "90", "", ""]),
        ("80-real;90a-virtual", ["90a-real", "80-real", "90", "80", ""]),
        ("100f", ["", "100f", "", "100", ""]),
        ("100a-real;120a", ["", "100a-real;120a", "100,120", "", ""]),
    ],
)
def test_a_build_claims_only_gpus_that_run_its_code(architectures, lists, tmp_path):
    assert configure(architectures, tmp_path).stderr.splitlines() == lists


@pytest.mark.parametrize("architectures", ["75", "80;sm_90", "all", "native"])
def test_other_lists_are_refused(architectures, tmp_path):
    result = configure(architectures, tmp_path)
    assert result.returncode != 0
    assert architectures.split(";")[-1] in result.stderr


def test_the_default_build_serves_every_gpu_from_ampere_on(tmp_path):
    text = (SCRIPT.parents[1] / "CMakeLists.txt").read_text()
    default = re.search(r'set\(RAGTILE_CUDA_ARCHITECTURES "(.*?)"', text)[1]
    *_, real, virtual = configure(default, tmp_path).stderr.splitlines()
    for gpu in (80, 86, 87, 89, 90, 100, 103, 110, 120, 121, 130):
        has_code = any(gpu // 10 * 10 <= int(each) <= gpu for each in real.split(","))
        assert has_code or any(int(each) <= gpu for each in virtual.split(",")), gpu
