"""Times a language model on one CPU thread: stock transformers in BF16, and ragtile."""

import time
from itertools import pairwise
from typing import Any

import torch
import typer
from ragtile.integrations.transformers import from_pretrained
from transformers import AutoModelForCausalLM


def milliseconds(model: Any, prompt: torch.Tensor, steps: int) -> list[float]:
    """For the prompt, and then for each step. Other processes' time is left out."""
    marks = [time.thread_time()]

    def mark(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append(time.thread_time())
        return scores

    length = {"min_new_tokens": 1 + steps, "max_new_tokens": 1 + steps}
    model.generate(prompt, do_sample=False, logits_processor=[mark], **length)
    return [(end - start) * 1e3 for start, end in pairwise(marks)]


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    format: str = "nvfp4",
    prompt_tokens: int = 128,
    steps: int = 32,
    rounds: int = 5,
) -> None:
    """The models take turns, and each figure is the least of its times."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    models = {
        "stock BF16": AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16),
        f"ragtile {format}": from_pretrained(model, format=format, dtype=torch.bfloat16),
    }
    prompt = torch.randint(models["stock BF16"].config.vocab_size, (1, prompt_tokens))
    times: dict[str, list[list[float]]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, each in models.items():
            times[name].append(milliseconds(each, prompt, steps))
    for name, runs in times.items():
        prefill, step = min(run[0] for run in runs), min(min(run[1:]) for run in runs)
        print(
            f"{name}: prefill {prefill / prompt_tokens:.2f} ms a token, "
            f"decoding {step:.1f} ms a token ({1e3 / step:.0f} tokens/s)"
        )


if __name__ == "__main__":
    typer.run(main)
