"""What an expert cache keeps, and what it refuses."""

import copy
from collections import OrderedDict

import pytest
import ragtile
import torch
from ragtile import ExpertCache

LAYERS, EXPERTS, TOP_K, WIDTH = 6, 16, 2, 32


def stacks(device="cpu", experts=EXPERTS):
    shapes = (experts, 2 * WIDTH, WIDTH), (experts, WIDTH, WIDTH)
    return [torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


class Model:
    def __init__(self, slots, device):
        self.cache = ExpertCache(ExpertCache.size_for(*stacks("meta"), slots), device)
        self.layers = [self.cache.add(*stacks()) for _ in range(LAYERS)]

    def run(self, steps):
        """Each step is `[layers, tokens, k]`. Returns the hits and the misses among them."""
        before, device = self.cache.stats(), self.cache.device
        for step in steps:
            for pair, ids in zip(self.layers, step.to(device), strict=True):
                hidden = torch.zeros(len(ids), WIDTH, device=device)
                ragtile.moe(hidden, *pair, ids, torch.ones(ids.shape, device=device))
        return tuple(now - then for now, then in zip(self.cache.stats(), before, strict=True))


def decoding(count):
    """Each layer's preferences drift, so recent experts are likely to come again."""
    logits, steps = torch.randn(LAYERS, 1, EXPERTS), []
    for _ in range(count):
        logits = 0.9 * logits + 0.44 * torch.randn_like(logits)
        steps.append(logits.topk(TOP_K).indices)
    return steps


def prefill(tokens):
    ids = torch.arange(tokens * TOP_K).view(1, tokens, TOP_K) % EXPERTS
    return [ids.expand(LAYERS, -1, -1)]


def hits_of_lru(steps, slots):
    kept, hits = OrderedDict(), 0
    for step in steps:
        for key in [(layer, e) for layer, ids in enumerate(step.tolist()) for e in ids[0]]:
            hits += kept.pop(key, False)
            kept[key] = True
            if len(kept) > slots:
                kept.popitem(last=False)
    return hits


@pytest.mark.parametrize("slots", [4, 8, 11, 12, 18, 24, 48, 96])
def test_it_hits_at_least_as_often_as_an_lru(device, slots):
    steps = decoding(150)
    hits, misses = Model(slots, device).run(steps)
    assert hits + misses == 150 * LAYERS * TOP_K
    assert hits >= max(hits_of_lru(steps, slots), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("slots", [1, 5, 20, 40, 70])
def test_a_gpu_counts_what_the_cpu_does(slots):
    several = [torch.randint(EXPERTS, (LAYERS, 5, TOP_K))]
    steps = decoding(20) + prefill(300) + several * 3 + decoding(20) + prefill(40) + decoding(5)
    assert Model(slots, "cuda").run(steps) == Model(slots, "cpu").run(steps)


@pytest.mark.parametrize("tokens", [40, 300])
def test_a_large_batch_leaves_the_recent_experts(device, tokens):
    model, recent = Model(3 * EXPERTS, device), decoding(1)
    model.run(decoding(30) + recent)
    hits, misses = model.run(prefill(tokens))
    assert hits + misses == LAYERS * EXPERTS
    assert model.run(recent) == (LAYERS * TOP_K, 0)


def test_a_prefetched_expert_counts_as_one_miss(device):
    model = Model(LAYERS * EXPERTS, device)
    assert model.run(prefill(300)) == (0, LAYERS * EXPERTS)
    assert model.run(prefill(300)) == (LAYERS * EXPERTS, 0)


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("24G", 24 * 10**9),
        ("24 gb", 24 * 10**9),
        (" 24GiB\n", 24 * 2**30),
        ("1.5 gib", 3 * 2**29),
        ("500M", 5 * 10**8),
        ("64Ki", 2**16),
        ("4096", 4096),
        (4096, 4096),
    ],
)
def test_sizes_are_read_as_people_write_them(size, nbytes):
    assert ExpertCache.parse_size(size) == nbytes


@pytest.mark.parametrize(
    "size", ["", "lots", "24 gigs", "1,5G", "-1G", "0", 0, "9" * 30, 2.5, True]
)
def test_other_sizes_are_refused(size):
    with pytest.raises((ValueError, TypeError), match="the size is"):
        ExpertCache(size, "cpu")


def test_a_pool_that_is_too_small_names_a_size_that_works(device):
    needed = ExpertCache.size_for(*stacks(), 1)
    with pytest.raises(ValueError, match=f"one of these experts needs {needed}"):
        ExpertCache(needed - 1, device).add(*stacks())
    with pytest.raises(ValueError, match="cannot hold even the cache's tables"):
        ExpertCache(24, device)
    ExpertCache(needed, device).add(*stacks())


def test_too_little_memory_is_refused_with_what_is_free(device):
    with pytest.raises(MemoryError, match=r"a pool of 900TiB does not fit on .*iB free"):
        ExpertCache("900TiB", device)
    with pytest.raises(MemoryError, match=r"need 900TiB of host memory, but only .*iB is free"):
        ExpertCache.check_host_memory(900 * 2**40)


def test_bad_stacks_are_refused_and_leave_the_cache_as_it_was(device):
    model = Model(20, device)
    cache, (gate_up, down) = model.cache, stacks()
    with pytest.raises(TypeError, match=r"gate_up is torch\.float32"):
        cache.add(gate_up.float(), down)
    with pytest.raises(ValueError, match=r"down has shape \[32, 32\]; it must be \[E, N, K\]"):
        cache.add(gate_up, down[0])
    with pytest.raises(ValueError, match=r"down has shape \[3, 32, 32\]; it must be \[E = 16"):
        cache.add(gate_up, down[:3])
    with pytest.raises(ValueError, match="1025 experts; the limit for a cached layer is 1024"):
        cache.add(*stacks(experts=1025))
    with pytest.raises(ValueError, match=r"mxfp4 of shape .* it must be bfloat16 of shape"):
        model.layers[0][1].copy_(ragtile.quantize(down, "mxfp4"))
    assert sum(model.run(decoding(1))) == LAYERS * TOP_K


def test_only_moe_takes_a_cached_pair(device):
    gate_up, down = Model(20, device).layers[0]
    rows = torch.zeros(EXPERTS, 1, WIDTH, device=device)
    ids = torch.zeros(EXPERTS, 1, dtype=torch.int32, device=device)
    with pytest.raises(TypeError, match="only one of gate_up and down is a CachedStack"):
        ragtile.moe(rows[:, 0], gate_up, down.cpu(), ids, ids.float())
    with pytest.raises(TypeError, match="CachedStack"):
        ragtile.masked_moe(rows, gate_up, down, ids[:, 0])
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.deepcopy(down)
