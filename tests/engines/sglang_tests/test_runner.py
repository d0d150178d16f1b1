from unittest import mock

import pytest
import ragtile
import torch
from model_runner import STEPS, generate, run
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from tiny_checkpoints import WHOLE_FP8
from torch.nn.functional import pad


@pytest.mark.parametrize(
    ("kind", "format", "options", "description"),
    [
        ("qwen3_moe", "fp8_128x128", {}, "block FP8 weights, FP8"),
        ("glm4_moe", "fp8_128x128", {"tp_size": 2, "ep_size": 2}, "block FP8 weights, FP8"),
        # That runner is SGLang's choice for gpt-oss on Hopper.
        ("gpt_oss", "mxfp4", {"moe_runner_backend": "marlin"}, "MXFP4 weights, BF16"),
        ("glm4_moe", "bf16", {}, "BF16 weights, BF16"),
        ("gpt_oss", "bf16", {}, "BF16 weights, BF16"),
        ("qwen3_moe", "w4a16", {}, "INT4 weights, BF16"),
        # The shards cut its groups.
        ("qwen3_moe", "w4a16_asymmetric", {"tp_size": 2}, "INT4 weights, BF16"),
    ],
)
def test_a_checkpoint_runs_on_ragtile(checkpoints, kind, format, options, description):
    checkpoint = checkpoints(kind, format)
    (tokens, logprobs, calls), log = run(checkpoint, **options)
    checkpoint.assert_matches(tokens, logprobs)
    assert calls == 2 * (STEPS + 1)
    runs = f"ragtile {ragtile.__version__} runs"
    experts, dense, routers = log
    assert (
        experts
        == f"{runs} 2 expert layers: model.layers.{{0-1}}.mlp.experts ({description} activations)"
    )
    assert "dense layers: model.layers.{0-1}.self_attn.qkv_proj, " in dense
    assert routers == f"{runs} 2 routers: model.layers.{{0-1}}.mlp.topk"


def _generate_and_count(runner):
    with (
        mock.patch("ragtile.linear", wraps=ragtile.linear) as linear,
        mock.patch("ragtile.route", wraps=ragtile.route) as route,
    ):
        return generate(runner), linear.call_count, route.call_count


def test_dense_fp8_layers_and_routers_run_on_ragtile(checkpoints):
    checkpoint = checkpoints("qwen3_moe", WHOLE_FP8)
    # On a CPU, SGLang would pack these weights for AMX. On Hopper it leaves them.
    with mock.patch.object(Fp8LinearMethod, "process_weights_after_loading"):
        ((tokens, logprobs, _), linears, routes), log = run(checkpoint, _generate_and_count)
    checkpoint.assert_matches(tokens, logprobs)
    assert (linears, routes) == (4 * (STEPS + 1), 2 * (STEPS + 1))
    assert log[1].endswith("self_attn.o_proj (block FP8 weights, FP8 activations)")


def _generate_as_on_a_gpu(runner):
    """There the model leaves the routed scaling factor to its router or its experts."""
    with mock.patch("sglang.srt.models.glm4_moe._is_cuda", True):
        return generate(runner)


@pytest.mark.parametrize("format", ["fp8_128x128", "bf16", "w4a16"])
def test_on_a_gpu_the_router_applies_the_routed_scaling_factor(checkpoints, format):
    checkpoint = checkpoints("glm4_moe", format)
    with (
        mock.patch("ragtile.integrations.sglang._plan.is_cpu", return_value=False),
        mock.patch("ragtile.supports", return_value=True),
    ):
        (tokens, logprobs, calls), _ = run(checkpoint, _generate_as_on_a_gpu)
    checkpoint.assert_matches(tokens, logprobs)
    assert calls == 2 * (STEPS + 1)


def _generate_from_fp8_rows(runner):
    """As under prefill context parallelism, which gathers only the quantized rows."""
    forward = FusedMoE.forward

    def gathered(layer, hidden, routing):
        q = ragtile.quantize(pad(hidden, (0, 0, 0, -len(hidden) % 4)), "fp8_1x128")
        rows = q.data, q.scales.mT.contiguous().mT
        return forward(layer, torch.full_like(hidden, torch.nan), routing, pre_quant_input=rows)

    with mock.patch.object(FusedMoE, "forward", gathered):
        return generate(runner)


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "fp8_128x128"), ("gpt_oss", "mxfp4")])
def test_rows_that_sglang_has_quantized_are_used(checkpoints, kind, format):
    checkpoint = checkpoints(kind, format)
    (tokens, logprobs, _), _ = run(checkpoint, _generate_from_fp8_rows)
    checkpoint.assert_matches(tokens, logprobs)


_DECLINED = {
    "its weights are torch.float16; try --dtype bfloat16": {
        "quant_config": None,
        "params_dtype": torch.float16,
    },
    "its checkpoint is not FP8 in blocks of [128, 128]": {"quant_config": Fp8Config(True)},
    "it has biases, in block FP8": {"with_bias": True},
    "the model sums the experts' results itself": {"no_combine": True, "inplace": False},
    "its routing weights multiply the input": {"apply_router_weight_on_input": True},
    "the plug-in lacks its activation, gated silu with limit 3.0, alpha None and beta None": {
        "gemm1_clamp_limit": 3.0
    },
}


def _layer(**options):
    block_fp8 = Fp8Config(True, weight_block_size=[128, 128])
    return FusedMoE(4, 256, 128, 0, 2, **{"quant_config": block_fp8, "prefix": "moe"} | options)


def _padded_scales():
    """Down's scales before loading, where SGLang pads I from 96 to 128 as it does on a GPU."""
    with mock.patch("sglang.srt.layers.quantization.mxfp4._is_cpu", False):
        layer = FusedMoE(4, 256, 96, 0, 2, quant_config=Mxfp4Config(None, True), prefix="moe")
    return layer.w2_weight_scale[0, 0].tolist()


def _single_layers(runner):
    adopted = [hasattr(_layer(**options).quant_method, "plan") for options in _DECLINED.values()]
    return adopted, _padded_scales()


@pytest.fixture(scope="module")
def single_layers(checkpoints):
    return run(checkpoints("qwen3_moe", "fp8_128x128"), _single_layers)


def test_other_layers_stay_with_sglang(single_layers):
    (adopted, _), log = single_layers
    assert not any(adopted)
    prefix = "ragtile leaves moe, and later layers like it, to SGLang: "
    assert log[3:] == [prefix + reason for reason in _DECLINED]


def test_mxfp4_is_padded_with_the_least_scale(single_layers):
    (_, scales), _ = single_layers
    assert scales == [0] * 4
