"""The real engine under Inductor, with the passes that vLLM runs on a GPU."""

import collections
import contextlib
from unittest import mock

import pytest
import ragtile
import torch
from tiny_checkpoints import WHOLE_FP8
from vllm.platforms import current_platform
from whole_engine import engine, generate

CALLS = ("linear", "norm_linear", "route", "norm_route", "moe")


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    """On a CPU, vLLM would trace the model without its own backend, and without its norms' IR."""
    configure = current_platform.check_and_update_config

    def keep_compilation(config):
        compilation = config.compilation_config
        mode = compilation.mode
        configure(config)
        compilation.mode, compilation.ir_enable_torch_wrap = mode, True

    monkeypatch.setattr(
        type(current_platform), "check_and_update_config", staticmethod(keep_compilation)
    )
    for name in ("rotary_embedding", "rms_norm", "fused_add_rms_norm"):
        monkeypatch.setattr(torch.ops._C, name, mock.Mock(), raising=False)


@contextlib.contextmanager
def counted():
    counts = collections.Counter()

    def counting(name, function):
        return lambda *args, **kwargs: counts.update([name]) or function(*args, **kwargs)

    with mock.patch.multiple(ragtile, **{n: counting(n, getattr(ragtile, n)) for n in CALLS}):
        yield counts


def _assert_a_layer_is_four_calls(checkpoint):
    compilation = {
        "mode": 3,
        "backend": "inductor",
        "compile_sizes": [],
        "custom_ops": ["none"],
        "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False},  # these need CUDA
    }
    with engine(checkpoint, compilation_config=compilation) as llm, counted() as counts:
        checkpoint.assert_matches(*generate(llm))
    assert counts == dict.fromkeys(("norm_linear", "linear", "norm_route", "moe"), 2 * 8)


@pytest.mark.parametrize(
    ("kind", "format"), [("qwen3_moe", WHOLE_FP8), ("gpt_oss", "mxfp4"), ("glm4_moe", WHOLE_FP8)]
)
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_layer_is_four_calls_also_from_the_cache(checkpoints, log, kind, format):
    _assert_a_layer_is_four_calls(checkpoints(kind, format))
    assert "ragtile's pass fused 2 norms and" in "\n".join(log)
    log.clear()
    _assert_a_layer_is_four_calls(checkpoints(kind, format))
    assert "ragtile's pass" not in "\n".join(log)
