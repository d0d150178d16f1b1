"""Fine-tunes a mixture of experts whose weights stay in 4 bits, with PEFT's LoRA and `Trainer`.

The text is the language reference that comes with Python. Its topics are split between training
and evaluation, and no paragraph is in both.
"""

from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import ragtile
import torch
import typer
from peft import LoraConfig, get_peft_model
from ragtile.integrations.transformers import from_pretrained
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

HELD_OUT = ("objects", "execmodel", "exceptions", "import", "function", "class", "calls", "types")


def paragraphs(names: Iterable[str]) -> list[str]:
    parts = (" ".join(part.split()) for name in names for part in topics[name].split("\n\n"))
    return list(dict.fromkeys(parts))


def samples(ids: list[int], count: int, length: int) -> list[dict[str, torch.Tensor]]:
    windows = torch.tensor(ids).unfold(0, length, length)
    return [{"input_ids": w, "labels": w} for w in windows[torch.randperm(len(windows))[:count]]]


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    format: str = "nvfp4",
    steps: int = 8,
    batch: int = 2,
    length: int = 128,
    held_out: int = 8,
    output: Path = Path("qlora-adapter"),
) -> None:
    """--model is a name on Hugging Face, or a folder. The default one is a 2.7 GB download.

    Each step takes --batch samples of --length tokens, and --held-out samples are scored before and
    after. --format bf16 trains the same adapter on the unquantized model, without ragtile.
    """
    has_gpu = ragtile.gemm_kernels("cuda") is not None
    options = {"dtype": torch.bfloat16, "device_map": "cuda" if has_gpu else "cpu"}
    if format == "bf16":
        base = AutoModelForCausalLM.from_pretrained(model, **options)
    else:
        base = from_pretrained(model, format=format, **options)
    with torch.device("meta"):
        bf16_bytes = 2 * type(base)(base.config).num_parameters()

    set_seed(0)
    tokenizer, scored = AutoTokenizer.from_pretrained(model), paragraphs(HELD_OUT)
    trained = [part for part in paragraphs(sorted(topics)) if part not in scored]
    scored_ids, trained_ids = (
        tokenizer(" ".join(parts), verbose=False).input_ids for parts in (scored, trained)
    )
    evaluation = samples(scored_ids, held_out, length)
    training = samples(trained_ids, steps * batch, length)

    config = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    network = get_peft_model(base, config)
    arguments = TrainingArguments(
        output,
        max_steps=steps,
        per_device_train_batch_size=batch,
        learning_rate=5e-4,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not has_gpu,
    )
    trainer = Trainer(network, arguments, train_dataset=training, eval_dataset=evaluation)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    network.save_pretrained(output)

    size = network.get_memory_footprint()
    print(f"Weights with the adapter: {size / 1e6:.0f} MB, {size / bf16_bytes:.0%} of BF16's")
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    typer.run(main)
