"""Generates text with a transformers mixture of experts, with its own experts and with ours."""

import ragtile
import torch
import typer
from ragtile.integrations import transformers as integration
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    prompt: str = "Why is the sky blue? Answer in two sentences.",
    tokens: int = 48,
) -> None:
    """--model is a name on Hugging Face, or a folder. The default one is a 2.7 GB download."""
    has_gpu = ragtile.gemm_kernels("cuda") is not None
    device, dtype = ("cuda", torch.bfloat16) if has_gpu else ("cpu", torch.float32)
    integration.register()
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    integration.cache_weights(network, backward=False)  # or every call would quantize them
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    start = inputs["input_ids"].shape[1]

    texts, predictions = [], []
    for implementation in ("eager", "ragtile"):
        network.set_experts_implementation(implementation)
        texts.append(network.generate(**inputs.to(device), max_new_tokens=tokens, do_sample=False))
        answer = tokenizer.decode(texts[-1][0, start:], skip_special_tokens=True)
        print(f"{implementation}: {answer}\n")
        predictions.append(network(texts[0]).logits[0, start - 1 : -1].float().log_softmax(-1))
    eager, ours = predictions
    divergence = (eager.exp() * (eager - ours)).sum(-1).mean()
    agreed = (eager.argmax(-1) == ours.argmax(-1)).sum()
    print(f"On eager's answer: the same top token at {agreed} of {len(eager)} places, ", end="")
    print(f"and a mean KL divergence of {divergence:.4f}")


if __name__ == "__main__":
    typer.run(main)
