"""vLLM's own loader on what the converter writes."""

import contextlib
from unittest import mock

import pytest
import ragtile
import torch
import transformers
from converted_models import Loaded, assert_same, convert, has_refusal, weights_of
from manual import readers_by_the_manual
from tiny_checkpoints import Checkpoint
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online import requantization
from vllm.plugins import load_general_plugins
from whole_engine import engine, generate

BY_THE_MANUAL = [
    (kind, options, "vLLM" in readers)
    for kind in ("llama", "qwen3_moe", "granitemoe", "llama4_text", "gpt_oss")
    for options, readers in readers_by_the_manual(kind).items()
]


def _stop(model, *_):
    raise Loaded(weights_of(model))


@contextlib.contextmanager
def _without_the_plug_in():
    load_general_plugins()
    stock = RoutedExperts._get_quant_method.__wrapped__
    with mock.patch.object(RoutedExperts, "_get_quant_method", stock):
        yield


def loaded(checkpoint):
    """vLLM chooses no kernel here, because most of them need a GPU."""
    repack = "vllm.model_executor.model_loader.base_loader.process_weights_after_loading"
    try:
        with (
            mock.patch(repack, _stop),
            requantization.skip_checkpoint_backend_selection(),
            pytest.raises(Loaded) as stopped,
            engine(checkpoint),
        ):
            pass
    finally:
        with mock.patch("gc.collect"):
            cleanup_dist_env_and_memory()
    return stopped.value.args[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, options) for kind, options, is_read in BY_THE_MANUAL if is_read),
        ("qwen3_moe", "int4_g128 --asymmetric"),
        ("granitemoe", "int4_g64"),
        ("deepseek_v3", "nvfp4"),
        ("qwen3_moe", "nvfp4 --exclude experts"),
        ("qwen3_moe", "nvfp4 --set *=nvfp4"),
        ("mixtral", "nvfp4 --set layers.0=fp8_128x128 --set o_proj=mxfp4"),
        ("mixtral", "mxfp4 --exclude layers.0"),
        ("granitemoe", "mxfp8 --exclude layers.0"),
        ("granitemoe", "fp8_128x128 --exclude layers.0"),
    ],
)
def test_vllm_loads_every_weight(tmp_path, kind, options):
    converted, twin = convert(kind, options, tmp_path)
    with _without_the_plug_in():
        expected = loaded(twin)
        assert_same(loaded(converted), expected)
    assert_same(loaded(converted), expected)


@pytest.mark.parametrize("format", ["fp8_128x128", "nvfp4"])
def test_granite_runs_though_transformers_refuses_it(tmp_path, format):
    converted, twin = convert("granitemoe", f"{format} --exclude self_attn", tmp_path)
    assert has_refusal(converted)
    model = transformers.AutoModelForCausalLM.from_pretrained(twin.folder, dtype=torch.float32)
    with engine(converted) as llm, mock.patch("ragtile.moe", wraps=ragtile.moe) as moe:
        Checkpoint(converted.folder, model).assert_matches(*generate(llm))
    assert moe.called


@pytest.mark.parametrize(("kind", "options"), [case[:2] for case in BY_THE_MANUAL if not case[2]])
def test_vllm_does_not_read_what_the_manual_leaves_out(tmp_path, kind, options):
    converted, twin = convert(kind, options, tmp_path)
    expected = loaded(twin)
    with pytest.raises((AssertionError, AttributeError, KeyError, RuntimeError, ValueError)):
        assert_same(loaded(converted), expected)


def test_vllm_refuses_partial_blocks_that_it_fuses(tmp_path):
    converted, _ = convert("llama", "fp8_128x128", tmp_path, intermediate_size=192)
    with pytest.raises(RuntimeError, match="exceeds dimension"):
        loaded(converted)
