"""lm-eval scores a quantized model, as the manual says."""

import datasets
import lm_eval
import pytest
from calibration import random_text
from lm_eval.models.huggingface import HFLM
from manual import run_recipe
from ragtile.integrations.transformers import from_pretrained


def texts():
    rows = datasets.Dataset.from_dict({"text": [random_text(size) for size in range(20, 120, 10)]})
    return {
        "task": "texts",
        "custom_dataset": lambda **_: {"test": rows},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }


def test_the_score_is_that_of_the_decoded_weights(name):
    names = run_recipe("models.md", "simple_evaluate", name=name, tasks=[texts()])
    decoded = from_pretrained(name, format="nvfp4")
    decoded.dequantize()
    expected = lm_eval.simple_evaluate(HFLM(decoded, tokenizer=name), tasks=[texts()])["results"]
    actual, expected = (each["texts"]["bits_per_byte,none"] for each in (names["scores"], expected))
    assert actual == pytest.approx(expected, rel=2e-3)
    assert actual != expected
