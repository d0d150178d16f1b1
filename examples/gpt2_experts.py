"""Measures FP8's error on real tensors.

Four of GPT-2's MLP input matrices serve as experts. Each gets the activations that reach it on a
different public-domain passage, so the groups are ragged.
"""

from pathlib import Path

import ragtile
import torch
import typer
from safetensors.torch import load_file, save_file

PASSAGES = {
    0: "Four score and seven years ago our fathers brought forth on this continent, a new nation, "
    "conceived in Liberty, and dedicated to the proposition that all men are created equal. Now we "
    "are engaged in a great civil war, testing whether that nation, or any nation so conceived and "
    "so dedicated, can long endure.",
    4: "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife.",
    8: "Call me Ishmael. Some years ago, never mind how long precisely, having little or no money "
    "in my purse, and nothing particular to interest me on shore, I thought I would sail about a "
    "little and see the watery part of the world.",
    11: "It was the best of times, it was the worst of times, it was the age of wisdom, it was the "
    "age of foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the "
    "season of Light, it was the season of Darkness, it was the spring of hope, it was the winter "
    "of despair.",
}


@torch.no_grad()
def export() -> dict[str, torch.Tensor]:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = AutoModel.from_pretrained("openai-community/gpt2")
    experts = [model.h[layer].mlp.c_fc for layer in PASSAGES]
    rows: list[torch.Tensor] = []
    for expert, passage in zip(experts, PASSAGES.values(), strict=True):
        with expert.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0][0])):
            model(**tokenizer(passage, return_tensors="pt"))
    return {
        "x": torch.cat(rows).bfloat16(),
        "weight": torch.stack([expert.weight.T for expert in experts]).bfloat16(),
        "bias": torch.stack([expert.bias for expert in experts]).bfloat16(),
        "offs": torch.tensor([len(group) for group in rows]).cumsum(0, dtype=torch.int32),
    }


def report(tensors: dict[str, torch.Tensor], device: str) -> None:
    x, weight, bias, offs = (tensors[name].to(device) for name in ("x", "weight", "bias", "offs"))
    a, b = ragtile.quantize(x, "fp8_1x128"), ragtile.quantize(weight, "fp8_128x128")
    y = ragtile.grouped_gemm(a, b, offs, bias=bias)

    print(f"{device}: error of a row against BF16, as a share of its norm")
    start = 0
    for group, (layer, end) in enumerate(zip(PASSAGES, offs.tolist(), strict=True)):
        exact = torch.nn.functional.linear(x[start:end], weight[group], bias[group]).float()
        errors = (y[start:end] - exact).norm(dim=1) / exact.norm(dim=1)
        mean, worst = errors.mean(), errors.max()
        print(f"  layer {layer:2}, {end - start:2} rows: mean {mean:.2%}, worst {worst:.2%}")
        start = end


def main(save: Path | None = None, load: Path | None = None) -> None:
    """Downloads GPT-2. For a machine with no network, --save the tensors and --load them there."""
    tensors = load_file(load) if load else export()
    if save:
        save_file(tensors, save)
    report(tensors, "cpu")
    if ragtile.gemm_kernels("cuda") is not None:
        report(tensors, "cuda")


if __name__ == "__main__":
    typer.run(main)
