"""`from_pretrained` with an expert cache."""

import logging
import re
import runpy
from unittest import mock

import peft
import pytest
import ragtile
import torch
from checkpoints import contents, convert
from lora import error, lora_config, randomize
from manual import DOCS, run_recipe
from ragtile._bench.problems.routing import trace_of
from ragtile.integrations.transformers import RagtileConfig, from_pretrained
from tiny_models import inputs_for, logits, tiny_model, typical_error
from transformers import AutoModelForCausalLM

POOL = "150KiB"  # It holds some of the eight experts in 4 or 8 bits, but never all.
BF16 = {"dtype": torch.bfloat16}


@pytest.fixture
def source(tmp_path, request):
    tiny_model(getattr(request, "param", "qwen3_moe")).save_pretrained(tmp_path / "in")
    return tmp_path / "in"


def generated(model):
    prompt = torch.tensor([[5, 9, 3]], device=model.device)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    return torch.stack(model.generate(prompt, min_new_tokens=6, max_new_tokens=6, **options).logits)


@pytest.mark.parametrize(
    ("source", "format"),
    [
        ("qwen3_moe", "fp8_128x128"),
        ("qwen3_moe", "int4_g32"),
        ("gpt_oss", "mxfp4"),
        ("glm4_moe", "nvfp4"),
        ("llama4_text", "nvfp4"),
    ],
    indirect=["source"],
)
def test_it_gives_the_bits_of_resident_experts(source, format, device):
    options = BF16 | {"format": format, "device_map": device}
    resident = from_pretrained(source, **options)
    model = from_pretrained(source, expert_cache=POOL, **options)
    assert torch.equal(generated(model), generated(resident))
    assert torch.equal(logits(model), logits(resident))
    assert model.expert_cache.device.type == device.type
    assert model.expert_cache.slots < 8
    assert model.expert_cache.stats().misses > 0
    assert model.num_parameters() == resident.num_parameters()
    assert not [name for name, _ in model.named_parameters() if name.endswith("down_proj_data")]


def test_the_recipe_has_a_pool_no_larger_than_the_experts(source, capsys):
    names = run_recipe("offloading.md", "expert_cache=", name=source, tokens=torch.tensor([[5, 9]]))
    cache = names["model"].expert_cache
    assert cache.slots == 8
    assert cache.stats().misses <= 8 < cache.stats().hits
    assert "% of the experts" in capsys.readouterr().out


def test_a_converted_checkpoint_is_saved_as_without_the_cache(source, tmp_path, device):
    convert(source, tmp_path / "out", "nvfp4")
    resident = from_pretrained(tmp_path / "out", device_map=device)
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out",
        quantization_config=RagtileConfig(expert_cache=POOL),
        device_map=device,
        output_loading_info=True,
    )
    assert not any(report.values())
    assert model.state_dict().keys() == resident.state_dict().keys()
    resident.save_pretrained(tmp_path / "resident")
    model.save_pretrained(tmp_path / "cached")
    assert contents(tmp_path / "cached") == contents(tmp_path / "resident")


@pytest.mark.parametrize("options", [{}, {"format": "nvfp4", "exclude": ["layers.0"]}])
def test_unquantized_experts_stay_in_bf16(source, tmp_path, device, options):
    options = BF16 | options | {"device_map": device}
    model = from_pretrained(source, expert_cache="250KiB", **options)
    assert model.model.layers[0].mlp.experts.down_proj.format == "bfloat16"
    resident = (from_pretrained if "format" in options else AutoModelForCausalLM.from_pretrained)(
        source, **options
    )
    assert typical_error(logits(model), logits(resident)) < 0.02
    model.save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved", expert_cache="1M", device_map=device)
    assert torch.equal(logits(again), logits(model))


def test_a_state_reaches_the_cache(source, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "other")
    model = from_pretrained(source, format="nvfp4", expert_cache=POOL)
    other = from_pretrained(tmp_path / "other", format="nvfp4", device_map=model.device)
    assert not torch.equal(generated(model), generated(other))
    model.load_state_dict(other.state_dict())
    assert torch.equal(generated(model), generated(other))


def test_lora_on_attention_trains_and_is_stored_without_copying_the_experts(
    source, tmp_path, device
):
    def trained(**options):
        model = from_pretrained(source, format="nvfp4", device_map=device, **BF16, **options)
        torch.manual_seed(0)
        model = randomize(peft.get_peft_model(model, lora_config(target_parameters=None)))
        model(**inputs_for(model)).logits.float().square().sum().backward()
        return model, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    with mock.patch.object(ragtile.CachedStack, "cpu", side_effect=AssertionError):
        model, gradients = trained(expert_cache=POOL)
        model.save_pretrained(tmp_path / "adapter")
        options = BF16 | {"format": "nvfp4", "expert_cache": POOL, "device_map": device}
        base, direct = (from_pretrained(source, **options) for _ in range(2))
        again = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        direct.load_adapter(str(tmp_path / "adapter"))
    assert error(gradients, trained()[1]) < 0.01
    assert torch.equal(logits(again), logits(model))
    resident = from_pretrained(source, format="nvfp4", device_map=device, **BF16)
    resident.load_adapter(str(tmp_path / "adapter"))
    assert torch.equal(logits(direct), logits(resident))


def test_what_cannot_work_is_refused_and_changes_nothing(source):
    model = from_pretrained(source, format="nvfp4", expert_cache=POOL)
    expected = logits(model)
    with pytest.raises(RuntimeError, match="cannot move to meta"):
        model.to("meta")
    with pytest.raises(ValueError, match="to dequantize, load without expert_cache"):
        model.dequantize()
    with pytest.raises(ValueError, match="in an expert cache, which cannot take adapters"):
        peft.get_peft_model(model, lora_config(target_modules=[]))
    assert torch.equal(logits(model.to(model.device)), expected)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("qwen3_moe", {"expert_cache": "a lot"}, "expert_cache is not a size.*'24GiB'"),
        ("qwen3_moe", {}, "it is torch.float32; give dtype=torch.bfloat16, or a format"),
        ("qwen3_moe", {"device_map": {"model": "cpu", "lm_head": "disk"}}, "on one device"),
        ("gpt_oss", BF16, "unquantized and transposed; give a format"),
        ("llama", {"format": "nvfp4"}, "LlamaForCausalLM has no stacks of experts"),
    ],
    indirect=["source"],
)
def test_a_model_that_cannot_use_a_cache(source, options, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(source, **{"expert_cache": "1G"} | options)


def test_experts_that_run_as_separate_products_are_refused(tmp_path):
    tiny_model("qwen3_moe", moe_intermediate_size=192).save_pretrained(tmp_path)
    from_pretrained(tmp_path, format="nvfp4", formats={"down_proj": "mxfp8"})
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts, because .* separate products"):
        from_pretrained(tmp_path, format="nvfp4", formats={"down_proj": "mxfp8"}, expert_cache="1G")


def test_a_pool_that_is_too_small_names_one_that_works(source):
    with pytest.raises(ValueError, match="is 24 bytes, too few for the 2 experts") as raised:
        from_pretrained(source, format="nvfp4", expert_cache=24)
    size = re.search(r"give it (\S+) or more", str(raised.value))[1]
    assert from_pretrained(source, format="nvfp4", expert_cache=size).expert_cache.slots == 2


def test_a_pool_that_does_not_fit_names_one_that_does(source, monkeypatch):
    rest = from_pretrained(source, format="nvfp4", expert_cache=POOL).get_memory_footprint()
    target = "ragtile.integrations.transformers._caching.free_bytes"
    monkeypatch.setattr(target, lambda _: rest + 200_000)
    with pytest.raises(MemoryError, match=r"the rest of the model leaves 195.31KiB") as raised:
        from_pretrained(source, format="nvfp4", expert_cache="24GiB")
    size = str(raised.value).rpartition("try ")[2]
    assert from_pretrained(source, format="nvfp4", expert_cache=size).expert_cache.nbytes < 200_000


def test_too_little_host_memory(source, monkeypatch):
    monkeypatch.setattr("ragtile._functional.memory.free_host_bytes", lambda: 200_000)
    with pytest.raises(MemoryError, match=r"all the experts in host memory.* need 324\.\d+KiB"):
        from_pretrained(source, format="nvfp4", expert_cache=POOL)


def test_the_example_replays_a_routing_no_worse_than_an_lru():
    example = runpy.run_path(DOCS.parent / "examples/expert_cache.py")
    routing = trace_of(layers=4, experts=16, top_k=2, locality=1.5)
    for slots in (2, 6, 16, 32):
        lru = example["lru_hit_rate"](routing, slots)
        assert example["cache_hit_rate"](routing, 16, slots) >= lru - 0.005
    assert lru > 0.8


def test_the_log_has_the_pools_share(source, caplog):
    logger = logging.getLogger("transformers.ragtile")
    with (
        caplog.at_level("INFO", logger.name),
        mock.patch.object(logger, "handlers", [caplog.handler]),
    ):
        from_pretrained(source, format="nvfp4", expert_cache=24e9)
    assert "holds 8 of 8 experts (100%)" in caplog.text
