"""Everything that users stored with release 0.2 opens, and gives the values that it gave then."""

import pytest
import ragtile
import torch
import torch.distributed as dist
import transformers
from ragtile.integrations import transformers as integration
from ranks import on_ranks, one_rank, world_mesh
from releases import (
    WRITTEN_BY_0_2,
    assert_gives_stored_output,
    blank_expert_parallel,
    describe_values,
    read_json,
)
from torch.distributed import checkpoint

MODELS = sorted(path.name[:-9] for path in WRITTEN_BY_0_2.glob("models/*-state.pt"))
LAYERS = ["plain", "cached", "automatic", "ungated", "mxfp4 by fp8", "nvfp4"]

same_transformers = pytest.mark.skipif(
    transformers.__version__ != "5.27.1",
    reason="a whole model's pickle holds the private state of transformers 5.27.1",
)


def unpickle(name, device="cpu"):
    return torch.load(WRITTEN_BY_0_2 / name, map_location=device, weights_only=False)


def assert_gives_stored_logits(model, case):
    assert_gives_stored_output(lambda ids: model(ids).logits, case, gpu_share=0.1)


def test_saved_shared_scales_decode_to_the_same_values(device):
    tensors = torch.load(WRITTEN_BY_0_2 / "quantized.pt", map_location=device, weights_only=True)
    assert describe_values(tensors, device) == read_json("quantized.json", WRITTEN_BY_0_2)


def test_quantized_linears_open_as_pickles_and_as_state_dicts(device):
    cases = unpickle("quantized_linear.pt", device)
    assert len(cases) == 8
    for case in cases.values():
        assert_gives_stored_output(case["module"], case)
        blank = ragtile.nn.QuantizedLinear(case["weight"], torch.zeros_like(case["state"]["bias"]))
        for part in blank.state_dict().values():
            part.zero_()
        blank.load_state_dict(case["state"])
        assert_gives_stored_output(blank, case)


@pytest.mark.parametrize("name", ["cached", "automatic", "gathered"])
def test_a_pickled_grouped_linear_runs_and_trains(device, name):
    case = unpickle("grouped_linear.pt", device)[name]
    module = case["module"]
    assert_gives_stored_output(module, case)
    module(*case["inputs"]).sum().backward()
    assert module.weight.grad.any()


@pytest.mark.parametrize("kind", ["group", "mesh"])
@pytest.mark.parametrize("name", LAYERS)
def test_an_expert_parallel_opens_as_a_pickle_and_as_a_state_dict(kind, name):
    with one_rank(torch.device("cpu")):
        placement = {"mesh": world_mesh()} if kind == "mesh" else {}
        case = unpickle(f"expert_parallel_{kind}_rank_0_of_1.pt")[name]
        assert_gives_stored_output(case["module"], case)
        module = blank_expert_parallel(case, **placement)
        module.load_state_dict(case["state"])
        assert_gives_stored_output(module, case)


def resume_rank(kind):
    placement = {"mesh": world_mesh()} if kind == "mesh" else {}
    cases = unpickle(f"expert_parallel_{kind}_rank_{dist.get_rank()}_of_2.pt")
    loaded = {n: blank_expert_parallel(c, **placement).state_dict() for n, c in cases.items()}
    checkpoint.load(loaded, checkpoint_id=WRITTEN_BY_0_2 / f"expert_parallel_{kind}_checkpoint")
    for name, case in cases.items():
        assert_gives_stored_output(case["module"], case)
        for state in (case["state"], loaded[name]):
            module = blank_expert_parallel(case, **placement)
            module.load_state_dict(state)
            assert_gives_stored_output(module, case)
    return len(cases)


@pytest.mark.parametrize("kind", ["group", "mesh"])
def test_two_ranks_resume_from_pickles_states_and_a_distributed_checkpoint(kind):
    assert on_ranks(2, resume_rank, kind) == [2, 2]


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_loads_to_the_same_values(name):
    tensors = ragtile.load(WRITTEN_BY_0_2 / f"models/{name}-converted")
    assert describe_values(tensors) == unpickle(f"models/{name}-state.pt")["values"]


@pytest.mark.parametrize("how", ["converted", "saved"])
@pytest.mark.parametrize("name", MODELS)
def test_a_models_folder_gives_the_same_logits(device, name, how):
    model = integration.from_pretrained(WRITTEN_BY_0_2 / f"models/{name}-{how}").to(device)
    assert_gives_stored_logits(model, unpickle(f"models/{name}-state.pt", device))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_its_state_dict(name):
    kind, format = name.split("-")
    case = unpickle(f"models/{name}-state.pt")
    model = integration.from_pretrained(WRITTEN_BY_0_2 / "models" / kind, format=format)
    for part in model.state_dict().values():
        part.zero_()
    model.load_state_dict(case["state"])
    assert_gives_stored_logits(model, case)


@same_transformers
@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_runs_and_saves(name, tmp_path):
    case, model = unpickle(f"models/{name}-state.pt"), unpickle(f"models/{name}-model.pt")
    assert_gives_stored_logits(model, case)
    model.save_pretrained(tmp_path)
    assert_gives_stored_logits(integration.from_pretrained(tmp_path), case)


@same_transformers
def test_a_pickled_model_with_cached_experts_runs():
    integration.register()
    case = unpickle("models/cached.pt")
    assert_gives_stored_logits(case["module"], case)
