import json
import os
import random
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

sys.path.append(str(Path(__file__).parents[1] / "python/support"))
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """A tokenizer, and texts that count in steps of one to three."""
    folder, generator = tmp_path_factory.mktemp("assets"), random.Random(0)
    words = ["<s>", "</s>", *map(str, range(62))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    with (folder / "texts.jsonl").open("w") as file:
        for _ in range(400):
            start, step = generator.randrange(62), generator.randint(1, 3)
            text = " ".join(str((start + step * index) % 62) for index in range(30))
            print(json.dumps({"text": text}), file=file)
    return folder
