"""Records how a model routes as it answers, and shows an expert cache's hit rate at each size."""

from collections import OrderedDict
from pathlib import Path

import ragtile
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "Explain how vaccines train the immune system.",
    "Write a Python class for a priority queue, with tests.",
    "Tell a long story about a lighthouse keeper.",
    "A train covers 150 km at 60 km/h, and then 90 km at 45 km/h. Derive its mean speed.",
]
PERCENTAGES = [2, 5, 10, 12.5, 20, 25, 30, 40, 50, 60, 75, 90]


@torch.no_grad()
def record(name: str, tokens: int) -> tuple[torch.Tensor, int]:
    """The experts of each generated token, `[tokens, layers, k]`, and the number in a layer."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name)
    layers = [module for module in model.modules() if hasattr(module, "gate_up_proj")]
    layers = [module for module in layers if hasattr(module, "num_experts")]
    chosen: list[torch.Tensor] = []
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model.generate(**inputs, min_new_tokens=tokens + 1, max_new_tokens=tokens + 1, do_sample=False)
    steps = torch.stack(chosen[len(layers) :]).unflatten(0, (tokens, len(layers)))
    # One answer follows another, as for a single user.
    return steps.permute(2, 0, 1, 3).flatten(0, 1), layers[0].num_experts


def cache_hit_rate(routing: torch.Tensor, experts: int, slots: int) -> float:
    """The policy sees only ids, so tiny experts stand for the model's."""
    stacks = torch.zeros(experts, 16, 8).bfloat16(), torch.zeros(experts, 8, 8).bfloat16()
    cache = ragtile.ExpertCache(ragtile.ExpertCache.size_for(*stacks, slots), "cpu")
    layers = [
        ragtile.nn.Experts(*cache.add(*stacks), activation_format="bfloat16")
        for _ in range(routing.shape[1])
    ]
    hidden, weights = torch.zeros(1, 8).bfloat16(), torch.ones(1, routing.shape[2])
    for token in routing:
        for layer, ids in zip(layers, token, strict=True):
            layer(hidden, ids[None], weights)
    return cache.stats().hit_rate


def lru_hit_rate(routing: torch.Tensor, slots: int) -> float:
    """A call first finds its hits, so that its misses do not evict them."""
    recent: OrderedDict[tuple[int, int], None] = OrderedDict()
    hits = 0
    for token in routing.tolist():
        for layer, ids in enumerate(token):
            hits += sum((layer, expert) in recent for expert in ids)
            for expert in ids:
                recent[layer, expert] = None
                recent.move_to_end((layer, expert))
            while len(recent) > slots:
                recent.popitem(last=False)
    return hits / routing.numel()


def draw(rows: list[tuple[float, float, float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    shares, ours, lru = (100 * torch.tensor(rows)).T
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(shares, ours, "o-", label="ExpertCache")
    axes.plot(shares, lru, "x--", label="LRU")
    axes.set(xlabel="Experts in the pool (%)", ylabel="Hit rate (%)", title=title, ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    tokens: int = 128,
    plot: Path | None = None,
) -> None:
    """Generates --tokens for each of four prompts. The default model is a 2.7 GB download."""
    routing, experts = record(model, tokens)
    count, layers, top_k = routing.shape
    print(f"{count} tokens each chose {top_k} of {experts} experts in {layers} layers.")
    print("Pool    Slots   ExpertCache   LRU")
    rows = []
    sizes = {max(top_k, round(layers * experts * percent / 100)) for percent in PERCENTAGES}
    for slots in sorted(sizes):
        share = slots / (layers * experts)
        ours, lru = cache_hit_rate(routing, experts, slots), lru_hit_rate(routing, slots)
        print(f"{share:5.1%} {slots:7} {ours:13.1%} {lru:6.1%}")
        rows.append((share, ours, lru))
    if plot is not None:
        draw(rows, model, plot)


if __name__ == "__main__":
    typer.run(main)
