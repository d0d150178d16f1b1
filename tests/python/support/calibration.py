"""Tiny models that can read text, and what transformers itself multiplies their weights by."""

import random
import string
from collections import defaultdict

import tokenizers
import torch
import transformers
from tiny_models import tiny_model
from torch.overrides import TorchFunctionMode

WINDOW = 512
_SYMBOLS = ["<s>", "?", " ", "\n", "\r", *string.ascii_letters]
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}"
    "{{ m.role }} {{ m.content }}\n{% endfor %}"
)


def save_tokenizer(folder):
    """Its tokens are characters, after one that starts every text."""
    vocabulary = {symbol: number for number, symbol in enumerate(_SYMBOLS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    special = {"bos_token": "<s>", "mask_token": "?"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    wrapped.save_pretrained(folder)


def model_with_tokenizer(folder, kind, **changes):
    model = tiny_model(kind, **changes)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def random_text(length):
    return "".join(random.Random(0).choices(string.ascii_letters, k=length))


class _Products(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.inputs, self.matrices = defaultdict(list), {}

    def _record(self, rows, matrix):
        rows = rows.reshape(-1, rows.shape[-1])
        self.matrices[matrix.data_ptr()] = matrix
        self.inputs[matrix.data_ptr()].append(rows[rows.any(-1)])

    def __torch_function__(self, function, _, arguments=(), options=None):
        if function is torch.nn.functional.linear:
            self._record(*arguments[:2])
        elif function is torch.bmm:
            for rows, matrix in zip(*arguments, strict=True):
                self._record(rows, matrix.T)
        elif function.__name__ == "matmul" and arguments[1].dim() == 2:
            self._record(arguments[0], arguments[1].T)
        return function(*arguments, **options or {})


def windows_of(text):
    ids = torch.tensor([_SYMBOLS.index(character) for character in text])
    return [torch.nn.functional.pad(part, (1, 0))[None] for part in ids.split(WINDOW - 1)]


def inputs_by_row(model, text):
    """For the values of any row of a weight, all the rows that it was multiplied by."""
    model.set_experts_implementation("eager")
    with _Products() as products:
        for window in windows_of(text):
            model(window)
    found = {}
    for address, matrix in products.matrices.items():
        found |= dict.fromkeys(map(tuple, matrix.tolist()), torch.cat(products.inputs[address]))
    return found
