"""`nn.Experts`. It must give the bits of `moe`."""

import copy
import gc
import pickle
import weakref

import pytest
import ragtile
import torch
from layers import TOKEN_TENSORS, quantized, random_layer, with_gradients
from reference import raw

OPTIONS = {"activation": "gelu", "clamp": 2.0, "up_offset": 1.0, "interleaved": True}


def split(layer, **options):
    weights = {name: value for name, value in layer.items() if name not in TOKEN_TENSORS}
    return ragtile.nn.Experts(**weights, **options), [layer[name] for name in TOKEN_TENSORS]


@pytest.mark.parametrize("caches", [False, True])
def test_plain_weights_train(device, caches):
    layer = random_layer(9, 4, 2, 136, 72, device, biases=True)
    module, call = split(layer, **OPTIONS)
    module.cache_weights(caches)
    expected = with_gradients(ragtile.moe, layer, layer["hidden"], **OPTIONS)
    result = module(*call)
    result.backward(layer["hidden"])
    assert raw(result) == raw(expected["result"])
    gradients = {name: raw(parameter.grad) for name, parameter in module.named_parameters()}
    assert gradients == {name: raw(expected[name]) for name in layer.keys() - set(TOKEN_TENSORS)}
    torch.optim.SGD(module.parameters(), 0.1).step()
    stepped = layer | {name: value.detach() for name, value in module.named_parameters()}
    assert raw(module(*call)) == raw(ragtile.moe(**stepped, **OPTIONS)) != raw(result)


def test_a_parameter_stays_the_one_that_it_is():
    layer = random_layer(3, 2, 1, 16, 8, "cpu")
    layer["down"] = torch.nn.Parameter(layer["down"], requires_grad=False)
    assert split(layer)[0].down is layer["down"]


def test_quantized_weights_survive_casts_moves_and_states(device):
    layer = quantized(random_layer(9, 4, 2, 136, 72, "cpu"), "nvfp4", scale_layout="swizzled")
    expert_map = torch.tensor([3, -1, 0, 1], dtype=torch.int32)
    module, call = split(layer, expert_map=expert_map)
    module, call = module.half().to(device), [tensor.to(device) for tensor in call]
    moved = {name: value.to(device) for name, value in layer.items()}
    expected = raw(ragtile.moe(**moved, expert_map=expert_map.to(device)))
    other, _ = split(
        quantized(random_layer(9, 4, 2, 136, 72, device), "nvfp4"), expert_map=-expert_map
    )
    other.to(device).load_state_dict(module.state_dict())
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for each in (
        module,
        other,
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        compiled,
    ):
        assert raw(each(*call)) == expected
    assert raw(ragtile.dequantize(module.down)) == raw(ragtile.dequantize(moved["down"]))
    assert repr(module) == "Experts(experts=4, hidden=136, intermediate=72, weights=nvfp4)"


def test_a_module_keeps_no_memory_that_its_state_has_given_up():
    module, call = split(quantized(random_layer(3, 2, 1, 32, 32, "cpu"), "mxfp4"))
    module(*call)
    storage = weakref.ref(module.down_data.untyped_storage())
    module.to("meta")
    gc.collect()
    assert storage() is None


def test_a_mistake_is_named_as_the_module_is_made():
    layer = random_layer(3, 2, 1, 16, 8, "cpu")
    with pytest.raises(ValueError, match=r"down has shape \[2, 16, 7\]; it must be .*I = 8"):
        split(layer | {"down": layer["down"][..., 1:]})
    with pytest.raises(TypeError, match="activaton"):
        split(layer, activaton="silu")


def test_an_assigned_weight_replaces_the_held_one():
    module, _ = split(quantized(random_layer(3, 2, 1, 32, 32, "cpu"), "nvfp4"))
    layer = quantized(random_layer(3, 4, 2, 64, 32, "cpu"), "mxfp4")
    other, call = split(layer)
    module.gate_up, module.down = layer["gate_up"], layer["down"]
    assert raw(module(*call)) == raw(ragtile.moe(**layer))
    assert module.state_dict().keys() == other.state_dict().keys()
    with pytest.raises(TypeError, match="down is of type Tensor; it must be a Quantized"):
        module.down = ragtile.dequantize(module.down)


@pytest.mark.parametrize("format", ["fp8_128x128", "nvfp4", "mxfp4"])
def test_a_state_that_was_cast_is_right_or_refused(format):
    layer = quantized(random_layer(3, 2, 1, 32, 32, "cpu"), format)
    module, call = split(layer)
    expected = raw(module(*call))
    state = {name: tensor.bfloat16() for name, tensor in module.state_dict().items()}
    if format == "mxfp4":
        module.load_state_dict(state)
    else:
        with pytest.raises(TypeError, match=r"scales? holds floats"):
            module.load_state_dict(state)
    assert raw(module(*call)) == expected


def test_a_cached_module_runs_on_the_meta_device_and_comes_back():
    module, call = split(random_layer(3, 2, 1, 32, 32, "cpu"))
    module.cache_weights()
    expected, state = module(*call), copy.deepcopy(module.state_dict())
    assert module.to("meta")(*(tensor.to("meta") for tensor in call)).shape == expected.shape
    module.to_empty(device="cpu").load_state_dict(state)
    assert raw(module(*call)) == raw(expected)
