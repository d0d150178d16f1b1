"""Training with `ExpertParallel`, and the guards around its shards."""

import copy

import pytest
import ragtile
import torch
import torch.distributed as dist
import transformers
from layers import TOKEN_TENSORS, quantized, random_layer
from manual import run_recipe
from ranks import on_ranks, one_rank, own_share, weight_quantizations, whole, world_mesh
from reference import raw
from safetensors.torch import load_file
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from versions import needs

PAGE = "training.md"
WEIGHTS = ("gate_up", "down", "gate_up_bias", "down_bias")
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
EXPERTS, WIDTH, STEPS = 4, 128, 8


class Unsharded(torch.nn.Module):
    def __init__(self, weights, in_bf16):
        super().__init__()
        self.experts, self.in_bf16 = torch.nn.ParameterDict(weights), in_bf16

    def forward(self, hidden, ids, weights):
        if not self.in_bf16:
            return ragtile.moe(hidden, topk_ids=ids, topk_weights=weights, **self.experts)
        gate_up, down, first_bias, last_bias = (self.experts[name].bfloat16() for name in WEIGHTS)
        both = hidden.bfloat16() @ gate_up.mT + first_bias[:, None]
        gate, up = both.chunk(2, -1)
        rows = (torch.nn.functional.silu(gate) * up) @ down.mT + last_bias[:, None]
        return (rows[ids, torch.arange(len(ids))[:, None]] * weights[..., None]).sum(1)


class Model(transformers.PreTrainedModel):
    """Without options, it has all the experts."""

    def __init__(self, seed=0, in_bf16=False, **options):
        super().__init__(transformers.PretrainedConfig())
        torch.manual_seed(seed)
        self.dense, self.router = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, EXPERTS)
        layer = random_layer(1, EXPERTS, 2, WIDTH, 64, "cpu", torch.float32, biases=True)
        weights = {name: layer[name] for name in WEIGHTS}
        parallel = ragtile.nn.ExpertParallel
        self.moe = parallel(**weights, **options) if options else Unsharded(weights, in_bf16)

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        y = self.moe(self.dense(x), ids, weights)
        y -= x.flip(-1)
        return y.square().mean()


def batch(step):
    return torch.randn(256, WIDTH, generator=torch.Generator().manual_seed(step))


def adam(model):
    dense = [*model.dense.parameters(), *model.router.parameters()]
    groups = [{"params": dense}, {"params": model.moe.parameters(), "betas": (0.8, 0.9)}]
    return torch.optim.AdamW(groups, lr=3e-3)


def clip(model):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def train(model, optimizer, steps=range(STEPS), clip=clip, device="cpu"):
    """Each step's mean loss and gradient norm, over two micro-batches."""
    history = []
    for step in steps:
        tokens = own_share(batch(step)) if dist.is_initialized() else batch(step)
        total = torch.zeros((), device=device)
        for x in tokens.to(device).chunk(2):
            loss = model(x) / 2
            loss.backward()
            total += loss.detach()
        if dist.is_initialized():
            dist.all_reduce(total)
            total /= dist.get_world_size()
        history += [total.item(), whole(clip(model)).item()]
        optimizer.step()
        optimizer.zero_grad()
    return history


def one_process(device="cpu", **options):
    model = Model(**options).to(device)
    return train(model, adam(model), device=device)


def with_fsdp(seed=0, device="cpu"):
    mesh = world_mesh(device)
    model = Model(seed, group=None).to(device)
    run_recipe(PAGE, "ignored_params", model=model, layer=model.moe, mesh=mesh)
    return model


def train_with_fsdp(device="cpu"):
    with weight_quantizations() as shapes:
        model = with_fsdp(device=device)
        history = train(model, adam(model), device=device)
    assert [shape[0] for shape in shapes] == [EXPERTS // dist.get_world_size()] * 2 * (STEPS + 1)
    return history


def assert_tracks(history, device="cpu"):
    in_bf16, in_fp8 = one_process(device, in_bf16=True), one_process(device)
    assert in_bf16[-2] < 0.95 * in_bf16[0]
    assert history == pytest.approx(in_bf16, rel=0.02)
    assert history == pytest.approx(in_fp8, rel=0.005)


def test_two_ranks_have_one_process_s_losses_and_norms():
    first, second = on_ranks(2, train_with_fsdp)
    assert first == second
    assert_tracks(first)


def test_one_rank_has_one_process_s_losses_and_norms(device):
    with one_rank(device):
        history = train_with_fsdp(device)
    assert_tracks(history, device)


def train_with_ddp():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    with pytest.raises(RuntimeError, match="overlapping meshes"):
        fully_shard(Model(mesh=mesh), mesh=mesh)
    model = Model(group=None)
    before = [raw(parameter.detach().to_local()) for parameter in model.moe.parameters()]
    wrapped = DistributedDataParallel(model)
    assert [raw(parameter.detach().to_local()) for parameter in model.moe.parameters()] == before

    def clip_mixed(model):
        return run_recipe(PAGE, "get_total_norm", model=model, torch=torch, limit=0.1)["norm"]

    return train(wrapped, adam(model), clip=clip_mixed), raw(model.dense.weight.detach())


def test_ddp_leaves_the_experts_and_keeps_its_replicas_equal():
    first, second = on_ranks(2, train_with_ddp)
    assert first == second
    assert_tracks(first[0])


def train_with_replicated_experts():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    model = Model(mesh=mesh["ep"])
    with pytest.raises(ValueError, match="can neither synchronize those experts nor leave"):
        DistributedDataParallel(model)
    frozen = Model(mesh=mesh["ep"])
    frozen.moe.requires_grad_(False)
    assert len(DistributedDataParallel(frozen).parameters_to_ignore) == len(WEIGHTS)
    with weight_quantizations() as shapes:
        run_recipe(PAGE, 'mesh["dp"]', model=model, layer=model.moe, mesh=mesh, dist=dist)

        def clip_meshes(model):
            return run_recipe(PAGE, "get_total_norm", model=model, torch=torch, limit=0.1)["norm"]

        history = train(model, adam(model), clip=clip_meshes)
    assert [shape[0] for shape in shapes] == [1] * 2 * (STEPS + 1)
    return history


def test_fsdp_shards_the_experts_again_over_another_dimension():
    assert_tracks(on_ranks(4, train_with_replicated_experts)[0])


def whole_state(model, optimizer):
    return [
        raw(whole(tensor).detach().flatten())
        for own in model.parameters()
        for tensor in (own, *(optimizer.state[own][key] for key in ADAM_STATE))
    ]


def train_and_save(folder):
    model = with_fsdp()
    optimizer = adam(model)
    train(model, optimizer, range(STEPS // 2))
    run_recipe(PAGE, "checkpoint.save", model=model, optimizer=optimizer, folder=folder)
    return whole_state(model, optimizer), train(model, optimizer, range(STEPS // 2, STEPS))


def resume(folder):
    model = with_fsdp(seed=1)
    optimizer = adam(model)
    with torch.no_grad():
        model(batch(0))  # The cache now holds other weights.
    model.reshard()
    names = {"checkpoint": checkpoint, "states": states, "folder": folder}
    run_recipe(PAGE, "checkpoint.load", model=model, optimizer=optimizer, **names)
    return whole_state(model, optimizer), train(model, optimizer, range(STEPS // 2, STEPS))


def test_two_ranks_resume_on_one_two_and_four(tmp_path):
    saved, expected = on_ranks(2, train_and_save, tmp_path)[0]
    for ranks in (1, 2, 4):
        loaded, history = on_ranks(ranks, resume, tmp_path)[0]
        assert loaded == saved
        # The weight gradient's blocks of rows depend on how the tokens are shared.
        assert history == pytest.approx(expected, rel=0 if ranks == 2 else 0.002)


def frozen_layer(seed, format):
    torch.manual_seed(seed)
    layer = quantized(random_layer(9, EXPERTS, 3, 40, 24, "cpu", biases=True), format)
    weights = {name: layer[name] for name in WEIGHTS}
    return layer, ragtile.nn.ExpertParallel(**weights, mesh=world_mesh())


def save_or_load_quantized(folder, saves):
    for format in ("fp8_128x128", "nvfp4"):
        layer, module = frozen_layer(0, format)
        if saves:
            checkpoint.save(module.state_dict(), checkpoint_id=folder / format)
        else:
            module = frozen_layer(1, format)[1]
            state = module.state_dict()
            checkpoint.load(state, checkpoint_id=folder / format)
            module.load_state_dict(state)
        assert raw(module(*(layer[name] for name in TOKEN_TENSORS))) == raw(ragtile.moe(**layer))


def test_quantized_experts_open_on_another_number_of_ranks(tmp_path):
    on_ranks(2, save_or_load_quantized, tmp_path, True)
    on_ranks(4, save_or_load_quantized, tmp_path, False)


def save_whole_models(folder):
    model = Model(group=None)
    with pytest.raises(ValueError, match="pass it a state_dict"):
        model.save_pretrained(folder)
    if dist.get_rank() == 0:
        (old := folder / "model-00001-of-00002.safetensors").touch()
        with pytest.raises(ValueError, match="pass it a state_dict"):
            model.save_pretrained(folder, state_dict=model.state_dict())
        assert old.exists()
    run_recipe(PAGE, "save_pretrained", model=model, states=states, folder=folder, dist=dist)


def test_a_whole_model_is_saved_with_all_its_experts_or_not_at_all(tmp_path):
    on_ranks(2, save_whole_models, tmp_path)
    saved, expected = load_file(tmp_path / "model.safetensors"), Model().state_dict()
    assert {key: raw(saved[key]) for key in saved} == {key: raw(expected[key]) for key in expected}


def save_from_the_main_process(folder):
    import peft

    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
    # Trainer saves a PreTrainedModel with save_pretrained.
    model = torch.nn.Sequential(Model(group=None))
    trainer = transformers.Trainer(model, arguments)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="save_model cannot"):
            trainer.save_model()
    with pytest.raises(ValueError, match="save_model cannot"):
        trainer.accelerator.save_model(model, folder)
    trainer.accelerator.prepare_model(model, evaluation_mode=True)
    with pytest.raises(ValueError, match="save_state cannot"):
        trainer.accelerator.save_state(folder)

    config = peft.LoraConfig(target_modules=["dense"], modules_to_save=["moe"])
    peft.get_peft_model(torch.nn.Sequential(Model(group=None)), config).save_pretrained(folder)
    dist.barrier()
    saved = load_file(folder / "adapter_model.safetensors")
    assert [len(tensor) for name, tensor in saved.items() if ".moe." in name] == [EXPERTS] * 4


@needs("peft", "0.22", "PEFT raises for a DTensor")
def test_trainer_accelerate_and_peft_do_not_save_one_rank_s_experts(tmp_path):
    pytest.importorskip("peft")
    on_ranks(2, save_from_the_main_process, tmp_path)


def test_a_cache_of_dtensors_can_be_made_in_inference_mode():
    with one_rank(torch.device("cpu")):
        model, x = Model(mesh=world_mesh()), batch(0)
        expected = model(x).item()
        model.moe.cache_weights()
        with torch.inference_mode():
            assert model(x).item() == expected
        model(x).backward()
    assert model.moe.experts.down.grad.to_local().any()


def load_each_rank_s_state(folder):
    model, x = Model(group=None), own_share(batch(0))
    torch.save({"state": model.state_dict(), "layer": model.moe}, folder / str(dist.get_rank()))
    dist.barrier()
    ranks = dist.get_rank(), 1 - dist.get_rank()
    own, other = (torch.load(folder / str(rank), weights_only=False) for rank in ranks)
    twin = Model(seed=1, mesh=world_mesh())
    for assign in (False, True):
        with pytest.raises(ValueError, match="load each rank's own state"):
            twin.load_state_dict(other["state"], strict=False, assign=assign)
    twin.load_state_dict(own["state"])
    assert twin(x) == model(x)
    twin.moe = other["layer"]
    with pytest.raises(ValueError, match="unpickle each rank's own module"):
        twin(x)


def test_a_rank_refuses_the_state_of_another(tmp_path):
    on_ranks(2, load_each_rank_s_state, tmp_path)


def test_a_moving_average_of_cached_dtensors_gives_its_own_weights_result(device):
    with one_rank(device):
        model, x = Model(group=None).to(device), batch(0).to(device)
        model.moe.cache_weights()
        average = copy.deepcopy(model)
        before = average(x).item()
        with torch.no_grad():
            own = list(average.moe.parameters())
            torch._foreach_lerp_(own, [2 * each for each in own], 0.1)
        found = average(x).item()
        average.moe.cache_weights(False)
        assert before != found == average(x).item()


@pytest.mark.parametrize("cached", [False, True])
def test_dtensors_get_unrounded_gradients(device, cached):
    layer = random_layer(90, EXPERTS, 2, 128, 64, device, biases=True)
    leaves = {name: layer[name].clone().requires_grad_() for name in WEIGHTS}
    with one_rank(device):
        module = ragtile.nn.ExpertParallel(**leaves)
        module.cache_weights(cached)
        for tensor in (*module.parameters(), *leaves.values()):
            tensor.grad_dtype = torch.float32
        module(*(layer[name] for name in TOKEN_TENSORS)).backward(layer["hidden"])
    ragtile.moe(**layer | leaves).backward(layer["hidden"])
    for name, parameter in module.experts.named_parameters():
        gradient = parameter.grad.to_local()
        assert not torch.equal(gradient, gradient.bfloat16().float())
        assert (gradient - leaves[name].grad).norm() < 0.08 * gradient.norm()


def test_the_first_recipe_and_its_misuse():
    layer = random_layer(9, EXPERTS, 3, 40, 24, "cpu")
    weights = layer["gate_up"], layer["down"]
    with one_rank(torch.device("cpu")):
        names = run_recipe(PAGE, "(ranks,)", **layer, ragtile=ragtile, device="cpu", ranks=1)
        assert raw(names["y"].detach()) == raw(ragtile.moe(**layer))
        assert list(names["layer"].state_dict()) == ["experts.gate_up", "experts.down"]
        with pytest.raises(ValueError, match="both group and mesh"):
            ragtile.nn.ExpertParallel(*weights, group=dist.group.WORLD, mesh=world_mesh())
        with pytest.raises(TypeError, match="mesh is of type ProcessGroup"):
            ragtile.nn.ExpertParallel(*weights, mesh=dist.group.WORLD)
        with pytest.raises(ValueError, match="mesh has 2 dimensions"):
            ragtile.nn.ExpertParallel(*weights, mesh=init_device_mesh("cpu", (1, 1)))
        module = ragtile.nn.ExpertParallel(*weights)
        assert list(module.state_dict()) == ["experts.gate_up", "experts.down"]
