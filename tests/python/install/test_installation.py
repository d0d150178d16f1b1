import os
import shutil
import subprocess
import sys
from pathlib import Path

import ragtile

QUICKSTART = Path(__file__).parents[3] / "examples/quickstart.py"
PACKAGE = Path(ragtile.__file__).parent


def run_quickstart(site, folder):
    """With no compiler on the PATH, and a home that cannot be written to."""
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": "", "HOME": os.devnull}
    command = [sys.executable, QUICKSTART]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_it_runs_with_no_compiler_and_no_home(tmp_path):
    result = run_quickstart(PACKAGE.parent, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "giving torch.bfloat16 [1000, 512]" in result.stdout
    assert float(result.stdout.split("worst row ")[1].split("%")[0]) < 5


def test_a_missing_library_is_named(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "ragtile", ignore=shutil.ignore_patterns("*.so"))
    result = run_quickstart(tmp_path, tmp_path)
    assert f"{tmp_path}/ragtile/_native.*.so, is missing" in result.stderr
