"""TRL trains adapters on a quantized model, as the manual says."""

import datasets
import peft
import pytest
import torch
import transformers
from manual import run_recipe
from ragtile.integrations.transformers import from_pretrained

_ANSWER = "the quick brown fox"
_CHAT = [{"role": "user", "content": "who"}, {"role": "assistant", "content": _ANSWER}]


@pytest.mark.parametrize("record", [{"messages": _CHAT}, {"text": _ANSWER}])
def test_the_saved_adapter_has_learned_the_answer(name, record):
    config = peft.LoraConfig(
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    chats = datasets.Dataset.from_list([record] * 32)
    run_recipe("fine-tuning.md", "SFTTrainer", name=name, config=config, chats=chats)

    tokens = transformers.AutoTokenizer.from_pretrained(name)(_ANSWER, return_tensors="pt")
    model = from_pretrained(name, format="nvfp4")
    before = model(**tokens, labels=tokens.input_ids).loss
    model = peft.PeftModel.from_pretrained(model, "adapter")
    assert model(**tokens, labels=tokens.input_ids).loss < before - 0.05
    trained = {key: value for key, value in model.named_parameters() if "lora_B" in key}
    assert sum("experts" in key for key in trained) == 4
    assert all(map(torch.any, trained.values()))
