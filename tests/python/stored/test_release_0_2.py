"""Everything that users stored with release 0.2 opens, and gives the values that it gave then."""

import copy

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
from tiny_models import logits, tiny_model
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict as states
from versions import needs

MODELS = sorted(path.name[:-9] for path in WRITTEN_BY_0_2.glob("models/*-state.pt"))
LAYERS = ["plain", "cached", "automatic", "ungated", "mxfp4 by fp8", "nvfp4"]

same_transformers = pytest.mark.skipif(
    transformers.__version__ != "5.27.1",
    reason="a whole model's pickle holds the private state of transformers 5.27.1",
)
same_torch = needs("torch", "2.16", "PyTorch cannot read the meshes and checkpoints of 2.16")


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


@pytest.mark.parametrize("kind", ["group", pytest.param("mesh", marks=same_torch)])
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
    other = f"expert_parallel_{kind}_rank_{1 - dist.get_rank()}_of_2.pt"
    with pytest.raises(ValueError, match="each rank's own"):
        module.load_state_dict(unpickle(other)[name]["state"], strict=False)
    return len(cases)


@pytest.mark.parametrize("kind", ["group", "mesh"])
@same_torch
def test_two_ranks_resume_from_pickles_states_and_a_distributed_checkpoint(kind):
    assert on_ranks(2, resume_rank, kind) == [2, 2]


@same_torch
def test_a_checkpoint_of_plain_shards_opens_on_another_number_of_ranks_with_its_moments():
    # Before there is a process group, a pickled module opens but cannot yet be distributed.
    cases = [unpickle(f"expert_parallel_group_rank_{rank}_of_2.pt")["plain"] for rank in (0, 1)]
    folder = WRITTEN_BY_0_2 / "expert_parallel_group_checkpoint"
    names = [f"state.experts_{rank}_to_{rank}.down.exp_avg" for rank in (0, 1)]
    stored = {name: torch.empty(1, 33, 9, dtype=torch.bfloat16) for name in names}
    options = states.StateDictOptions(flatten_optimizer_state_dict=True)
    with one_rank(torch.device("cpu")):
        checkpoint.load({"moments": stored}, checkpoint_id=folder)
        module = blank_expert_parallel(cases[0])
        optimizer = torch.optim.AdamW(module.parameters(), lr=5)
        weights, moments = states.get_state_dict(module, optimizer, options=options)
        checkpoint.load({"plain": weights, "moments": moments}, checkpoint_id=folder)
        states.set_state_dict(
            module, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options
        )
    down, state = module.experts.down, optimizer.state[module.experts.down]
    assert torch.equal(down.to_local(), torch.cat([case["module"].experts.down for case in cases]))
    assert torch.equal(state["exp_avg"].to_local(), torch.cat(list(stored.values())))
    assert (state["step"], optimizer.param_groups[0]["lr"]) == (1, 0.001)


def test_an_optimizer_that_holds_a_pickled_layer_s_plain_parameters_trains_it():
    case = unpickle("expert_parallel_group_rank_0_of_1.pt")["cached"]
    module = case["module"]
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    with one_rank(torch.device("cpu")):
        module(*case["inputs"]).sum().backward()
        optimizer.step()
        assert not torch.equal(module(*case["inputs"]), case["output"])


def test_an_optimizer_goes_on_from_the_plain_state_that_it_saved():
    case = unpickle("expert_parallel_group_rank_0_of_1.pt")["plain"]
    plain = [torch.nn.Parameter(tensor.clone()) for tensor in case["state"].values()]
    stored = torch.optim.AdamW(plain)

    def step(optimizer, parameters):
        for parameter in parameters:
            parameter.grad = parameter.detach() / 2
        optimizer.step()

    step(stored, plain)
    with one_rank(torch.device("cpu")):
        assert_gives_stored_output(case["module"], case)
        module = blank_expert_parallel(case)
        module.load_state_dict(dict(zip(case["state"], plain, strict=True)))
        optimizer = torch.optim.AdamW(module.parameters())
        optimizer.load_state_dict(copy.deepcopy(stored.state_dict()))
        step(optimizer, module.parameters())
    step(stored, plain)
    assert torch.equal(module.experts.down.to_local(), plain[1])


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
def test_a_model_loads_its_state_dict(name, tmp_path):
    kind, format = name.split("-")
    case = unpickle(f"models/{name}-state.pt")
    model = integration.from_pretrained(WRITTEN_BY_0_2 / "models" / kind, format=format)
    for part in model.state_dict().values():
        part.zero_()
    model.load_state_dict(case["state"])
    assert_gives_stored_logits(model, case)
    model.save_pretrained(tmp_path)
    assert describe_values(ragtile.load(tmp_path)) == case["values"]


def test_a_state_of_four_bits_opens_where_transformers_joins_two_layers(tmp_path):
    tiny_model("minimax_m3_vl").save_pretrained(tmp_path)
    former = integration.from_pretrained(tmp_path, format="nvfp4", formats={"*": "nvfp4"})
    model = integration.from_pretrained(tmp_path, format="nvfp4")
    model.load_state_dict(former.state_dict())
    assert torch.equal(logits(model), logits(former))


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
