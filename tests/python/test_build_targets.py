"""The GPUs that a build claims must be those that it has kernels for."""

import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cmake/architectures.cmake"
LISTS = ("hopper", "portable", "real", "virtual")


def configure(architectures, folder):
    prints = "".join(f'message("${{{name}_architectures}}")\n' for name in LISTS)
    (folder / "print.cmake").write_text(f'include("{SCRIPT}")\n{prints}')
    command = ["cmake", f"-DRAGTILE_CUDA_ARCHITECTURES={architectures}", "-P", "print.cmake"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("architectures", *LISTS),
    [
        ("80-real;90-real;120", "90a-real", "80-real;120", "80,90,120", "120"),
        ("89-virtual", "", "89-virtual", "", "89"),
        ("90-real", "90a-real", "", "90", ""),
        ("90", "90a-real", "90-virtual", "90", "90"),
        ("90a", "90a-real", "", "90", ""),
        ("80-real;90a-virtual", "90a-real", "80-real", "80,90", ""),
        ("100f", "", "100f", "100", ""),
    ],
)
def test_only_plain_ptx_serves_later_gpus(architectures, hopper, portable, real, virtual, tmp_path):
    lists = configure(architectures, tmp_path).stderr.splitlines()
    assert lists == [hopper, portable, real, virtual]


@pytest.mark.parametrize("architectures", ["75", "80;sm_90", "all", "native"])
def test_other_lists_are_refused(architectures, tmp_path):
    result = configure(architectures, tmp_path)
    assert result.returncode != 0
    assert architectures.split(";")[-1] in result.stderr
