"""`vllm serve` as a user starts it, with two worker processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import requests
from tiny_checkpoints import PROMPT

_OPTIONS = [
    "--host=127.0.0.1",
    "--tensor-parallel-size=2",
    "--skip-tokenizer-init",
    "--max-model-len=128",
    "--max-num-seqs=4",
    f"--kv-cache-memory-bytes={1 << 24}",
    "--gpu-memory-utilization=0.1",
    "--enforce-eager",
    f"--compilation-config={json.dumps({'custom_ops': ['none']})}",
]


@contextlib.contextmanager
def _server(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, f"--port={port}"]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            command + _OPTIONS, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("has_cache", [False, True])
def test_gpt_oss_on_two_tensor_parallel_ranks(checkpoints, tmp_path, monkeypatch, has_cache):
    if has_cache:
        monkeypatch.setenv("RAGTILE_EXPERT_CACHE", "24GiB")
        monkeypatch.delenv("RAGTILE_VLLM")
    checkpoint, log = checkpoints("gpt_oss", "mxfp4"), tmp_path / "log"
    request = {"prompt": PROMPT, "max_tokens": 1, "prompt_logprobs": 0}
    with _server(checkpoint.folder, log) as url, requests.Session() as client:
        client.trust_env = False  # no proxy
        response = client.post(f"{url}/v1/completions", json=request, timeout=300)
    assert response.ok, response.text
    steps = response.json()["choices"][0]["prompt_logprobs"][1:]
    logprobs = [step[str(token)]["logprob"] for token, step in zip(PROMPT[1:], steps, strict=True)]
    checkpoint.assert_matches(PROMPT, logprobs)
    assert log.read_text().count("runs 2 expert layers") == 2  # once for each rank
    assert log.read_text().count("holds 8 of 8 experts") == 2 * has_cache
