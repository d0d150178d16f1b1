"""Single INT4 layers, from each writer's tensors."""

from unittest import mock

import pytest
import ragtile
import torch
from expert_layers import (
    EXPERTS,
    HIDDEN,
    assert_close,
    build,
    deliver,
    dirty,
    load,
    random_call,
    reference,
)
from int4_writers import marker_of, random_int4, tensors_of
from torch.nn.functional import pad
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

pytestmark = pytest.mark.usefixtures("one_rank")

CT = "compressed-tensors"


@pytest.fixture(autouse=True)
def _a_capability(monkeypatch):
    """Without one, vLLM refuses AWQ in `moe_wna16`."""
    monkeypatch.setattr(
        current_platform, "get_device_capability", lambda *_: DeviceCapability(9, 0)
    )


def _config(writer, size=32, symmetric=False, method=None, **settings):
    marker = {"desc_act": False} | marker_of(writer, size, symmetric) | settings
    return get_quantization_config(method or marker["quant_method"]).from_config(marker)


def _weights(writer, size=32, symmetric=False, intermediate=128):
    """What the writer stores, and the values."""
    stored, values = {}, {}
    up = (intermediate, HIDDEN)
    for name, shape in {"gate": up, "up": up, "down": up[::-1]}.items():
        stack = [random_int4(shape, size, symmetric, torch.bfloat16, 0.02) for _ in range(EXPERTS)]
        stored[name] = [{k[1:]: v for k, v in tensors_of(writer, "", q).items()} for q in stack]
        values[name] = torch.stack([q.values for q in stack])
    return stored, values


def _assert_holds(layer, values):
    gate_up, down, _ = layer.quant_method.plan.operands(layer)
    expected = torch.cat([values["gate"], values["up"]], 1), values["down"]
    for q, wanted in zip((gate_up, down), expected, strict=True):
        assert torch.equal(ragtile.dequantize(q, torch.float32), wanted)


@pytest.mark.parametrize(
    ("writer", "size", "symmetric", "method"),
    [
        (CT, 32, True, None),
        (CT, 64, False, None),
        (CT, 256, False, None),
        ("awq", 128, False, None),
        ("awq", 32, False, "moe_wna16"),
        ("gptqmodel", 128, True, None),
        ("gptqmodel", -1, True, None),
        ("autogptq", 32, False, "moe_wna16"),
        ("gptqmodel", 32, False, "moe_wna16"),
        ("gptq_v2", 32, False, "moe_wna16"),
        ("auto_round:auto_gptq", 32, False, "inc"),
        ("auto_round:auto_gptq", 32, True, "inc"),
        ("auto_round:auto_awq", 32, False, "inc"),
    ],
)
def test_the_layer_holds_the_writers_values_once(writer, size, symmetric, method):
    stored, values = _weights(writer, size, symmetric, 256)
    layer = load(build(_config(writer, size, symmetric, method), 256), stored)
    _assert_holds(layer, values)
    gate_up, down, _ = layer.quant_method.plan.operands(layer)
    assert sum(p.nbytes for p in layer.parameters()) == gate_up.nbytes + down.nbytes


def test_one_scale_in_each_row_for_which_vllm_must_choose_a_kernel(monkeypatch):
    monkeypatch.setattr(
        int_wna16, "_get_priority_backends", lambda: [int_wna16.WNA16MoEBackend.MARLIN]
    )
    monkeypatch.setattr(
        int_wna16.MarlinExperts, "is_supported_config", lambda *_, **__: (True, None)
    )
    stored, values = _weights(CT, -1, True)
    _assert_holds(load(build(_config(CT, -1, True)), stored), values)


@pytest.mark.parametrize("ranks", [4, 8])
@pytest.mark.parametrize("writer", [CT, "awq"])
def test_shards_that_cut_groups_add_up(writer, ranks):
    (stored, values), call = _weights(writer, 128, intermediate=768), random_call()
    layers = [build(_config(writer, 128), 768, rank=rank, ranks=ranks) for rank in range(ranks)]
    total = sum(load(dirty(layer), stored).forward_modular(*call).double() for layer in layers)
    assert_close(total, reference(values, *call), "int4")


def test_expert_parallel_ranks_add_up():
    (stored, values), call = _weights("awq"), random_call()
    parallel = {"enable_expert_parallel": True}
    layers = [build(_config("awq"), rank=rank, ranks=2, parallel=parallel) for rank in (0, 1)]
    total = sum(load(layer, stored).forward_modular(*call).double() for layer in layers)
    assert_close(total, reference(values, *call), "int4")


@pytest.mark.parametrize("writer", [CT, "awq"])
def test_eplb_moves_every_part_of_an_expert(writer):
    stored, values = _weights(writer)
    layer = load(build(_config(writer)), stored)
    assert layer.quant_method.supports_eplb
    for part in layer.get_expert_weights():
        part.copy_(part.roll(1, 0))
    _assert_holds(layer, {name: stack.roll(1, 0) for name, stack in values.items()})


def test_a_dispatchers_padding_adds_nothing():
    round_up = "ragtile.integrations.vllm._method.maybe_roundup_layer_hidden_size"
    with mock.patch(round_up, return_value=HIDDEN + 128):
        layer = build(_config("awq"))
    (stored, values), (x, *routing) = _weights("awq"), random_call()
    result = load(dirty(layer), stored).forward_modular(pad(x, (0, 128)), *routing)
    assert_close(result[:, :HIDDEN], reference(values, x, *routing), "int4")
    assert not result[:, HIDDEN:].any()


@pytest.mark.parametrize("layer_by_layer", [False, True])
@pytest.mark.parametrize(("writer", "symmetric"), [(CT, False), ("awq", False), ("gptq_v2", True)])
def test_a_reload_keeps_every_address(writer, symmetric, layer_by_layer):
    layer = build(_config(writer, symmetric=symmetric))
    layerwise.record_metadata_for_reloading(layer)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    load(layer, _weights(writer, symmetric=symmetric)[0])
    stored, values = _weights(writer, symmetric=symmetric)
    if layer_by_layer:
        layerwise.initialize_layerwise_reload(layer)
        deliver(layer, stored)
        layerwise.finalize_layerwise_processing(layer, None)
    else:
        load(layer, stored)
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses
    _assert_holds(layer, values)


def test_biases_that_the_model_does_not_declare_must_be_zero():
    layer = build(_config("autogptq", symmetric=True))
    deliver(layer, {"down": [{"bias": torch.zeros(HIDDEN)}] * EXPERTS})
    with pytest.raises(ValueError, match="values for the experts' w2_bias"):
        deliver(layer, {"down": [{"bias": torch.ones(HIDDEN)}] * EXPERTS})


def _act_order():
    config = _config("gptqmodel", symmetric=True)
    config.desc_act = True  # vLLM 0.26 accepts it
    return config


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (lambda: _config("gptqmodel", symmetric=True, bits=8), {}, "are INT8, not INT4"),
        (_act_order, {}, "(act-order)"),
        (lambda: _config(CT), {"has_bias": True}, "it has biases"),
        (lambda: _config(CT, 16), {}, "a group is 16; all must be multiples of 32"),
    ],
)
@pytest.mark.usefixtures("any_vllm_kernel")
def test_other_layers_stay_with_vllm(log, config, options, reason):
    assert not hasattr(build(config(), **options).quant_method, "plan")
    assert reason in log[0]
