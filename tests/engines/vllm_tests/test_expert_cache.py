"""`RAGTILE_EXPERT_CACHE` in the real engine."""

import re

import pytest
import ragtile
import torch
from expert_layers import build, deliver, load, quant_config, random_call, random_weights
from ragtile.integrations.vllm import register
from safetensors.torch import load_file
from tiny_checkpoints import WHOLE_FP8
from vllm import envs
from vllm.distributed import cleanup_dist_env_and_memory
from whole_engine import engine, generate

POOL = "700KiB"


@pytest.fixture
def use_cache(monkeypatch):
    def use(size=POOL):
        monkeypatch.setenv("RAGTILE_EXPERT_CACHE", size)
        for other in ("RAGTILE_VLLM", "RAGTILE_PORTABLE_KERNELS"):
            monkeypatch.delenv(other, raising=False)
        register()  # vLLM calls it only once in a process

    return use


def other_layer(name):
    return re.sub(r"(?<=layers\.)\d(?=\.mlp\.experts)", lambda digit: "10"[int(digit[0])], name)


def expert_bytes(model):
    return sum(p.nbytes for name, p in model.named_parameters() if re.search(r"w\d+_weight", name))


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("glm4_moe", WHOLE_FP8),
        ("gpt_oss", "mxfp4"),
        ("qwen3_moe", "modelopt_nvfp4"),
        ("qwen3_moe", "per_tensor_fp8"),
        ("qwen3_moe", "per_channel_fp8"),
        ("qwen3_moe", "awq"),
        ("qwen3_moe", "bf16"),
    ],
)
def test_it_gives_the_bits_of_resident_experts(checkpoints, log, use_cache, kind, format):
    checkpoint = checkpoints(kind, format)
    with engine(checkpoint) as llm:
        expected = generate(llm)
    use_cache({"bf16": "1300KiB", "mxfp4": "300KiB"}.get(format, POOL))
    with engine(checkpoint) as llm:
        assert generate(llm) == expected
        (counts,) = llm.collective_rpc("expert_cache_stats")
        assert llm.apply_model(expert_bytes) == [0]
        if format != "per_tensor_fp8":  # vLLM cannot reload its input scales a layer at a time.
            llm.collective_rpc("reload_weights")
            assert generate(llm) == expected
    assert counts["misses"] > 0
    assert re.search(r"expert cache of \S+iB holds \d+ of \d+ experts \(\d\d%\)", "\n".join(log))


def test_a_large_pool_shrinks_and_the_log_has_its_hit_rate(
    checkpoints, log, use_cache, monkeypatch
):
    use_cache("24 gb")
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "1e-9")
    with engine(checkpoints("qwen3_moe", "nvfp4")) as llm:
        for _ in range(2):
            generate(llm)
    assert re.search(r"cache of \S+[KM]iB holds (\d+) of \1 experts \(100%\)", "\n".join(log))
    assert log[-1].startswith("ragtile's expert cache hit rate: 100.0% of the last")


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4")])
def test_a_reload_reaches_the_cache(checkpoints, use_cache, kind, format):
    checkpoint = checkpoints(kind, format)
    use_cache("1G")
    with engine(checkpoint) as llm:
        expected = generate(llm)
        stored = load_file(checkpoint.folder / "model.safetensors")
        swapped = {other_layer(name): tensor for name, tensor in stored.items()}
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": swapped.items()})
        assert generate(llm) != expected
        llm.collective_rpc("reload_weights")
        assert generate(llm) == expected
        assert llm.apply_model(expert_bytes) == [0]
        with pytest.raises(RuntimeError, match="load new ones by reload_weights"):
            llm.apply_model(lambda model: model.load_weights(stored.items()))
        with pytest.raises(RuntimeError, match="a state dict would lack the experts"):
            llm.apply_model(torch.nn.Module.state_dict)


@pytest.mark.parametrize("format", ["bf16", "nvfp4", "awq"])
def test_a_partial_reload_raises_and_loses_nothing(checkpoints, use_cache, format):
    checkpoint = checkpoints("qwen3_moe", format)
    stored = load_file(checkpoint.folder / "model.safetensors")
    use_cache("1G")
    with engine(checkpoint) as llm:
        expected = generate(llm)
        for pattern, lack in [
            (r"layers\.0\.mlp\.experts\.1\.", "w1 of its expert 0; 1 such"),
            (r"experts.*down_proj", "w13_"),
            (r"^(?!.*experts\.2\.up_proj)", "w3 of its expert 2; 2 such"),
        ]:
            part = [item for item in stored.items() if re.search(pattern, item[0])]
            with pytest.raises(RuntimeError, match=f"lacks {lack}"):
                llm.collective_rpc("reload_weights", kwargs={"weights_iterator": part})
            assert generate(llm) == expected
        llm.collective_rpc("reload_weights")
        assert generate(llm) == expected


def test_a_draft_with_larger_experts_shares_the_pool(checkpoints, log, use_cache):
    checkpoint, draft = (checkpoints("qwen3_moe", format) for format in ("nvfp4", "bf16"))
    options = {"method": "draft_model", "model": str(draft.folder), "num_speculative_tokens": 2}
    use_cache("10MB")
    with engine(checkpoint, speculative_config=options):
        assert "holds 16 of 16 experts" in "\n".join(log)
    use_cache()
    try:
        too_few = pytest.raises(ValueError, match="too few for the 2 experts")
        with too_few, engine(checkpoint, speculative_config=options):
            pass
    finally:
        cleanup_dist_env_and_memory()


def test_each_engine_of_a_process_has_its_own_counts(checkpoints, use_cache):
    use_cache()
    with engine(checkpoints("qwen3_moe", "nvfp4")) as first:
        generate(first)
        counts = first.collective_rpc("expert_cache_stats")
        with engine(checkpoints("qwen3_moe", "nvfp4")) as second:
            assert first.collective_rpc("expert_cache_stats") == counts
            assert second.collective_rpc("expert_cache_stats") != counts


def test_dummy_weights(checkpoints, use_cache):
    checkpoint = checkpoints("qwen3_moe", "fp8_128x128")
    with engine(checkpoint, load_format="dummy") as llm:
        expected = generate(llm)
    use_cache()
    with engine(checkpoint, load_format="dummy") as llm:
        assert generate(llm) == expected


def test_each_expert_parallel_rank_has_a_pool(checkpoints, use_cache):
    checkpoint = checkpoints("qwen3_moe", "nvfp4")
    use_cache()
    with engine(checkpoint, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        llm.collective_rpc("reload_weights")
        checkpoint.assert_matches(*generate(llm))
        first, second = llm.collective_rpc("expert_cache_stats")
    assert min(*first.values(), *second.values()) > 0


def test_compiled_graphs_are_kept_apart(use_cache):
    register()
    without = envs.compile_factors()
    use_cache()
    assert envs.compile_factors() != without


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        ("24", {}, r"is 24 bytes, too few for the 2 experts .* give it \S+iB or more"),
        (POOL, {"dtype": "float16"}, r"layers\.0\.mlp\.experts cannot use the cache: .*float16"),
        (POOL, {"cpu_offload_gb": 1}, "does not work with --cpu-offload-gb"),
    ],
)
def test_what_cannot_work_stops_the_engine(checkpoints, use_cache, size, options, message):
    checkpoint = checkpoints("qwen3_moe", "bf16")
    use_cache(size)
    try:
        with pytest.raises(ValueError, match=message), engine(checkpoint, **options):
            pass
    finally:
        cleanup_dist_env_and_memory()


def test_a_layer_that_runs_through_the_dispatcher(one_rank, any_vllm_kernel, use_cache):
    def layer():
        return build(quant_config("fp8_128x128"), top_k=1, apply_router_weight_on_input=True)

    weights, call = random_weights("fp8_128x128"), random_call(top_k=1)
    resident = load(layer(), weights)
    use_cache()
    cached, cache = layer(), ragtile.ExpertCache(POOL, "cpu")
    deliver(cached, weights)
    cached.quant_method.move_to_cache(cached, cache)
    cached.quant_method.process_weights_after_loading(cached)
    first, second = (
        each.quant_method.apply(each, *call, None, None) for each in (resident, cached)
    )
    assert torch.equal(first, second)
    assert cache.stats().misses > 0
