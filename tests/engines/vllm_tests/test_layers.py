"""Single layers, for the settings that would each need a model or many ranks."""

from types import SimpleNamespace
from unittest import mock

import pytest
import ragtile
import torch
from expert_layers import (
    EXPERTS,
    HIDDEN,
    NAME,
    assert_close,
    build,
    deliver,
    dirty,
    load,
    quant_config,
    random_call,
    random_weights,
    reference,
)
from ragtile.integrations.vllm import _plan
from ragtile.integrations.vllm._method import RagtileMethod, check_interfaces
from torch.nn.functional import gelu, pad, relu, silu
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts as GptOssExperts
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.v1.worker import ubatching

FP8 = "fp8_128x128"


pytestmark = pytest.mark.usefixtures("one_rank")


def _clamped(gate, up, limit, alpha=1.0, beta=0.0):
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu"}, lambda gate, up: gelu(gate) * up),
        ({"activation": "gelu_tanh"}, lambda gate, up: gelu(gate, approximate="tanh") * up),
        ({"swiglu_limit": 1.0}, lambda gate, up: _clamped(gate, up, 1.0)),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 2.0,
                "swiglu_alpha": 1.702,
                "swiglu_beta": 1.0,
            },
            lambda gate, up: _clamped(gate, up, 2.0, 1.702, 1.0),
        ),
        ({"activation": "relu2_no_mul"}, lambda x: relu(x) ** 2),
        ({"activation": "silu_no_mul"}, silu),
    ],
)
def test_activations(options, activation):
    gated = not options.get("activation", "").endswith("_no_mul")
    weights, call = random_weights("nvfp4", gated=gated), random_call()
    names = ("gate_proj", "down_proj", "up_proj" if gated else None)
    layer = load(build(quant_config("nvfp4"), ckpt_names=names, **options), weights)
    assert_close(layer.forward_modular(*call), reference(weights, *call, activation), "nvfp4")


@pytest.mark.parametrize("ranks", [4, 8])
@pytest.mark.parametrize("format", [FP8, "nvfp4", "bf16"])
def test_tensor_parallel_shards_of_192_and_96_add_up(format, ranks):
    weights, call = random_weights(format, 768), random_call()
    layers = [build(quant_config(format), 768, rank=rank, ranks=ranks) for rank in range(ranks)]
    total = sum(load(dirty(layer), weights).forward_modular(*call).double() for layer in layers)
    assert_close(total, reference(weights, *call), format)


@pytest.mark.parametrize("format", [FP8, "nvfp4", "bf16"])
def test_expert_parallel_ranks_add_up(format):
    weights, call = random_weights(format), random_call()
    parallel = {"enable_expert_parallel": True}
    layers = [build(quant_config(format), rank=rank, ranks=2, parallel=parallel) for rank in (0, 1)]
    assert [len(layer.w2_weight) for layer in layers] == [EXPERTS // 2] * 2
    total = sum(load(layer, weights).forward_modular(*call).double() for layer in layers)
    assert_close(total, reference(weights, *call), format)


def test_routing_weights_on_the_input():
    weights, (x, topk_weights, ids) = random_weights("nvfp4"), random_call(top_k=1)
    layer = load(build(quant_config("nvfp4"), top_k=1, apply_router_weight_on_input=True), weights)
    expected = reference(weights, x * topk_weights.bfloat16(), torch.ones_like(topk_weights), ids)
    assert_close(layer.forward_modular(x, topk_weights, ids), expected, "nvfp4")
    with mock.patch("ragtile.moe"), torch.profiler.profile() as profile:
        layer.forward_modular(x, topk_weights, ids)
    assert "aten::fill_" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("format", [FP8, "nvfp4", "bf16"])
def test_a_dispatchers_padding_of_the_hidden_size_is_zeroed_by_each_load(format):
    round_up = "ragtile.integrations.vllm._method.maybe_roundup_layer_hidden_size"
    with mock.patch(round_up, return_value=HIDDEN + 128):
        layer = build(quant_config(format))
    for _ in range(2):
        weights, (x, *routing) = random_weights(format), random_call()
        result = load(dirty(layer), weights).forward_modular(pad(x, (0, 128)), *routing)
        assert_close(result[:, :HIDDEN], reference(weights, x, *routing), format)
        assert not result[:, HIDDEN:].any()


def _gpt_oss(intermediate=128, **options):
    options |= {"activation": "swigluoai", "has_bias": True}
    return build(GptOssMxfp4Config(), intermediate, routed_experts_cls=GptOssExperts, **options)


@pytest.mark.parametrize("intermediate", [2880, 160])  # 160 leaves the last rank nothing
def test_gpt_osss_padded_shards_add_up_in_dirty_memory(intermediate):
    shapes = {"w13": (2 * intermediate, HIDDEN), "w2": (HIDDEN, intermediate)}
    stacks = {
        k: ragtile.quantize(torch.randn(EXPERTS, *s) / 16, "mxfp4") for k, s in shapes.items()
    }
    total, call = 0, random_call()
    for rank in range(4):
        layer = dirty(_gpt_oss(intermediate, rank=rank, ranks=4))
        for name, q in stacks.items():
            parts = {"weight": q.data, "weight_scale": q.scales.view(torch.uint8)}
            for part, tensor in (parts | {"bias": torch.zeros(q.shape[:2])}).items():
                key = f"{name}_{part}"
                for e in range(EXPERTS):
                    layer.weight_loader(getattr(layer, key), tensor[e], key, f"gpt_oss_{name}", e)
        layer.quant_method.process_weights_after_loading(layer)
        total += layer.forward_modular(*call).double()

    def activation(both):
        return _clamped(both[..., ::2], both[..., 1::2], 7.0, 1.702, 1.0)

    weights = {"gate": stacks["w13"], "down": stacks["w2"]}
    assert_close(total, reference(weights, *call, activation), "nvfp4")


@pytest.mark.usefixtures("any_vllm_kernel")
def test_eplb_with_gpt_oss_is_refused_as_by_stock_vllm():
    with pytest.raises(NotImplementedError, match="EPLB is not supported GptOssMxfp4MoEMethod"):
        _gpt_oss(ranks=2, parallel={"enable_expert_parallel": True, "enable_eplb": True})


@pytest.mark.parametrize(
    ("overlaps", "dispatchers_sms", "max_sms"),
    [(False, None, None), (True, None, 132 - 24), (True, 8, 132 - 8), (True, 0, None)],
)
def test_dual_batch_overlap_keeps_its_sms(monkeypatch, overlaps, dispatchers_sms, max_sms):
    layer = build(quant_config(FP8), ranks=2, parallel={"enable_expert_parallel": True})
    load(layer, random_weights(FP8))
    manager = SimpleNamespace(max_sms_used=lambda: dispatchers_sms)
    communicator = SimpleNamespace(all2all_manager=manager)
    monkeypatch.setenv("VLLM_DBO_COMM_SMS", "24")
    monkeypatch.setattr(_plan, "num_compute_units", lambda _: 132)
    monkeypatch.setattr(_plan, "get_ep_group", lambda: mock.Mock(device_communicator=communicator))
    with (
        mock.patch.dict(ubatching._THREAD_ID_TO_CONTEXT, {0: 0} if overlaps else {}),
        mock.patch("ragtile.moe", wraps=ragtile.moe) as moe,
    ):
        layer.forward_modular(*random_call())
    assert moe.call_args.kwargs.get("max_sms") == max_sms


class _Fp8Dispatcher(BatchedPrepareAndFinalize):
    """Delivers what DeepEP's low-latency dispatch does: FP8 rows, and column-major scales."""

    def prepare(self, *args, **kwargs):
        rows, _, meta, *others = super().prepare(*args, **kwargs)
        q = ragtile.quantize(rows, "fp8_1x128")
        return q.data, q.scales.mT.contiguous().mT, meta, *others


@pytest.mark.parametrize(
    ("format", "dispatcher"),
    [
        ("nvfp4", BatchedPrepareAndFinalize),
        ("bf16", BatchedPrepareAndFinalize),
        (FP8, _Fp8Dispatcher),
    ],
)
def test_batched_dispatch(format, dispatcher):
    weights, call = random_weights(format), random_call()
    layer = load(build(quant_config(format)), weights)
    method = layer.quant_method
    method.moe_kernel = method.make_kernel(layer, dispatcher(len(call[0]), EXPERTS, 1, 0))
    with mock.patch("ragtile.masked_moe", wraps=ragtile.masked_moe) as masked_moe:
        assert_close(layer.forward_modular(*call), reference(weights, *call), format)
    assert masked_moe.call_count == 1


@pytest.mark.parametrize(
    ("format", "dtype"), [(FP8, torch.float8_e4m3fn), ("nvfp4", None), ("bf16", None)]
)
def test_deepep_is_asked_for_fp8_only_if_the_experts_take_it(format, dtype):
    layer = build(quant_config(format))
    parallel = layer.moe_config.moe_parallel_config
    parallel.use_ep, parallel.dp_size, parallel.all2all_backend = True, 2, "deepep_low_latency"
    config = layer.quant_method.get_fused_moe_quant_config(layer)
    assert isinstance(config, FusedMoEQuantConfig)
    assert (config.quant_dtype, config.block_shape) == (dtype, dtype and [128, 128])


@pytest.mark.parametrize("format", [FP8, "nvfp4", "bf16"])
def test_batch_invariant_mode(format, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert envs.VLLM_BATCH_INVARIANT
    layer, call = load(build(quant_config(format)), random_weights(format)), random_call(70)
    experts = type(layer.quant_method.moe_kernel.fused_experts)
    key = (None, None, experts.activation_format())
    assert experts.is_supported_config(experts, layer.moe_config, *key) == (True, None)
    alone = [layer.forward_modular(*(part[i : i + 1] for part in call)) for i in range(70)]
    assert torch.equal(torch.cat(alone), layer.forward_modular(*call))


def _reload_layerwise(layer, weights):
    layerwise.initialize_layerwise_reload(layer)
    deliver(layer, weights)
    layerwise.finalize_layerwise_processing(layer, None)
    return layer


@pytest.mark.parametrize("reload", [load, _reload_layerwise])
@pytest.mark.parametrize("format", [FP8, "nvfp4", "bf16"])
def test_weights_are_used_in_place_and_a_reload_keeps_every_address(format, reload):
    def addresses(layer):
        gate_up, down, _ = layer.quant_method.plan.operands(layer)
        names = ("data", "scales", "global_scale")
        parts = [getattr(q, name, None) for q in (gate_up, down) for name in names]
        return [part.data_ptr() for part in parts if part is not None]

    layer = build(quant_config(format))
    layerwise.record_metadata_for_reloading(layer)
    created = {layer.w13_weight.data_ptr(), layer.w2_weight.data_ptr()}
    before = addresses(load(layer, random_weights(format)))
    weights, call = random_weights(format), random_call()
    assert addresses(reload(layer, weights)) == before
    assert created <= set(before)
    assert_close(layer.forward_modular(*call), reference(weights, *call), format)


def test_a_call_runs_no_operator_but_ragtiles():
    layer, call = load(build(quant_config(FP8)), random_weights(FP8)), random_call()
    with mock.patch("ragtile.moe") as moe, torch.profiler.profile() as profile:
        assert layer.forward_modular(*call) is moe.return_value
    assert {event.name for event in profile.events()} <= {"aten::detach", "detach"}


class _OwnKernels(RoutedExperts):
    def _get_quant_method(self, *args):
        return super()._get_quant_method(*args)


class _OwnMethod(RoutedExperts):
    def _get_quant_method(self, prefix, config, moe_config):
        return config.get_quant_method(self, prefix)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (lambda: None, {"params_dtype": torch.float16}, "are torch.float16; try --dtype bfloat16"),
        (lambda: None, {"intermediate": 100}, "must be multiples of 8 for bfloat16"),
        (lambda: quant_config(FP8, block=64), {}, "its FP8 blocks are [64, 64], not [128, 128]"),
        (lambda: quant_config(FP8), {"intermediate": 192}, "I is 192, which is not whole FP8"),
        (lambda: quant_config("nvfp4"), {"intermediate": 48}, "must be multiples of 32 for nvfp4"),
        (lambda: quant_config(FP8), {"activation": "swiglustep"}, "activation, swiglustep with"),
        (lambda: quant_config(FP8), {"swiglu_alpha": 1.5}, "silu with limit None, alpha 1.5"),
        (lambda: quant_config("nvfp4"), {"has_bias": True}, "it has biases"),
        (
            lambda: quant_config("nvfp4"),
            {"ranks": 2, "parallel": {"enable_expert_parallel": True, "enable_eplb": True}},
            "EPLB would move NVFP4 experts",
        ),
        (lambda: quant_config(FP8), {"parallel": {"enable_elastic_ep": True}}, "elastic expert"),
        (lambda: quant_config(FP8), {"routed_experts_cls": _OwnKernels}, "chooses its own kernels"),
        (lambda: quant_config(FP8), {"routed_experts_cls": _OwnMethod}, "chooses its own kernels"),
        (
            lambda: quant_config(FP8),
            {
                "ranks": 2,
                "is_sequence_parallel": True,
                "parallel": {"enable_expert_parallel": True, "all2all_backend": "moonep"},
            },
            "the all2all backend is moonep",
        ),
    ],
)
@pytest.mark.usefixtures("any_vllm_kernel")
def test_other_layers_stay_with_vllm(log, config, options, reason):
    layers = [build(config(), **options) for _ in range(2)]
    assert not any(isinstance(layer.quant_method, RagtileMethod) for layer in layers)
    (warning,) = log
    assert warning.startswith(f"ragtile leaves {NAME}, and later layers like it, to vLLM: ")
    assert reason in warning


@pytest.mark.usefixtures("any_vllm_kernel")
def test_a_device_without_kernels_stays_with_vllm(log):
    with mock.patch("ragtile.supports", return_value=False):
        assert not isinstance(build(quant_config(FP8)).quant_method, RagtileMethod)
    assert "cannot multiply fp8_128x128 weights on cpu; see `ragtile info`" in log[0]


@pytest.mark.usefixtures("any_vllm_kernel")
def test_the_portable_kernels_take_a_layer_only_when_asked_to(log, monkeypatch):
    monkeypatch.setattr("ragtile.gemm_kernels", lambda _: "portable")
    monkeypatch.delenv("RAGTILE_PORTABLE_KERNELS")
    assert not isinstance(build(quant_config(FP8)).quant_method, RagtileMethod)
    assert "set RAGTILE_PORTABLE_KERNELS=1" in log[0]
    monkeypatch.setenv("RAGTILE_PORTABLE_KERNELS", "1")
    assert isinstance(build(quant_config(FP8)).quant_method, RagtileMethod)


@pytest.mark.usefixtures("any_vllm_kernel")
def test_a_model_that_normalizes_each_experts_result_stays_with_vllm(log):
    engine = VllmConfig()
    engine.model_config = SimpleNamespace(hf_config=SimpleNamespace(model_type="ergo"))
    with mock.patch("ragtile.integrations.vllm._plan.get_current_vllm_config", return_value=engine):
        assert not isinstance(build(quant_config(FP8)).quant_method, RagtileMethod)
    assert "normalizes each expert's result" in log[0]


def test_the_option_for_fp8_activations_must_be_0_or_1_for_any_weights(monkeypatch):
    monkeypatch.setenv("RAGTILE_FP8_ACTIVATIONS", "yes")
    with pytest.raises(ValueError, match="RAGTILE_FP8_ACTIVATIONS is 'yes'; it must be 0 or 1"):
        build(quant_config(FP8))


def test_rays_workers_get_both_variables():
    switches = {"RAGTILE_VLLM", "RAGTILE_FP8_ACTIVATIONS", "RAGTILE_PORTABLE_KERNELS"}
    assert switches <= get_env_vars_to_copy()


def test_compiled_graphs_are_cached_apart_from_stock_vllms():
    assert envs.compile_factors()["RAGTILE_VLLM"].startswith(ragtile.__version__)


def test_a_changed_interface_is_noticed(monkeypatch):
    monkeypatch.setattr(FusedMoEMethodBase, "apply", lambda self, layer, x: x)
    with pytest.raises(AttributeError, match=r"FusedMoEMethodBase.apply takes \['self', 'layer', "):
        check_interfaces()
