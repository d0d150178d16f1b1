"""vLLM serves what the converter writes by default: experts in 4 bits, and the rest in FP8.

As a script, it runs vLLM on each folder, and writes the answer beside it.
"""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from whole_engine import engine, generate

CASES = [
    ("qwen3_moe", "nvfp4"),
    ("qwen3_moe", "mxfp4"),
    ("mixtral", "int4_g32"),
    ("glm4_moe", "nvfp4"),
]
if not version("vllm").startswith("0.26."):  # Its Granite has no name for a global scale.
    CASES.append(("granitemoe", "nvfp4"))
_ON_A_GPU = {
    "attention_backend": "TRITON_ATTN",
    "enforce_eager": True,
    "compilation_config": {"mode": 0},
    "kernel_config": {},
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.02,
}


def answer(folder, monkeypatch):
    from vllm.v1.executor import uniproc_executor

    if has_gpu := torch.cuda.is_available():
        # These kernels would be compiled as they are first used, which takes minutes.
        for name in ("USE_DEEP_GEMM", "BLOCKSCALE_FP8_GEMM_FLASHINFER", "USE_FLASHINFER_SAMPLER"):
            monkeypatch.setenv(f"VLLM_{name}", "0")
        store = f"file://{folder}.store"  # vLLM 0.26 would open a port, even for one rank.
        monkeypatch.setattr(
            uniproc_executor, "get_distributed_init_method", lambda *_: store, False
        )
    with engine(SimpleNamespace(folder=folder), **_ON_A_GPU if has_gpu else {}) as llm:
        return generate(llm)


def converted(kind, format, root):
    from converted_models import convert
    from tiny_checkpoints import Checkpoint

    out, twin = convert(kind, format, root)
    model = transformers.AutoModelForCausalLM.from_pretrained(twin.folder, dtype=torch.float32)
    return Checkpoint(out.folder, model)


@pytest.mark.parametrize(("kind", "format"), CASES)
def test_with_the_plug_in(tmp_path, monkeypatch, log, kind, format):
    checkpoint = converted(kind, format, tmp_path)
    least = 0.25 if kind == "mixtral" else 0.3  # On a GPU, its control is 0.29.
    checkpoint.assert_matches(*answer(checkpoint.folder, monkeypatch), least_control=least)
    assert "runs 2 expert layers" in "\n".join(log)
    assert "block FP8" in "\n".join(log)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_without_the_plug_in_on_a_gpu(tmp_path):
    """In a new process, because the plug-in cannot be taken out of this one."""
    checkpoints = [converted(*case, tmp_path / "-".join(case)) for case in CASES]
    environment = os.environ | {"RAGTILE_VLLM": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    folders = [checkpoint.folder for checkpoint in checkpoints]
    subprocess.run([sys.executable, __file__, *folders], env=environment, check=True)
    for checkpoint in checkpoints:
        checkpoint.assert_matches(*json.loads(checkpoint.folder.with_suffix(".json").read_text()))


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        folder.with_suffix(".json").write_text(json.dumps(answer(folder, pytest.MonkeyPatch())))
    assert "ragtile.integrations.vllm" not in sys.modules
