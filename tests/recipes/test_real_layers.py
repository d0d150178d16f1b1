"""Multiplies a real model's expert weights by the rows that they really get."""

from pydoc_data.topics import topics

import pytest
import ragtile
import torch
import transformers
from per_token import FORMATS, quantized_rows, rounded_rows, rounded_weights
from ragtile._bench.harness.candidate import row_errors
from ragtile._functional.machine import runs_on_gpu

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def products():
    """The rows and the weights of both products of the busiest expert, in every third layer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["objects"], return_tensors="pt")
    recorded = []

    def record(experts, arguments):
        hidden, ids, _ = arguments
        busiest = ids.flatten().bincount().argmax()
        x, gate_up = hidden[(ids == busiest).any(1)], experts.gate_up_proj[busiest]
        gate, up = (x @ gate_up.T).chunk(2, -1)
        recorded.extend([(x, gate_up), (experts.act_fn(gate) * up, experts.down_proj[busiest])])

    for layer in model.model.layers[2::3]:
        layer.block_sparse_moe.experts.register_forward_pre_hook(record)
    with torch.no_grad():
        model.model(text.input_ids[:, :128])
    return [(x, weight.detach().clone()) for x, weight in recorded]


@pytest.mark.parametrize("format", FORMATS)
def test_fp8_per_token_is_within_half_a_percent_of_float64(products, format):
    device = "cuda" if runs_on_gpu() else "cpu"
    errors = []
    for x, weight in products:
        b = ragtile.quantize(weight, format)
        result = ragtile.gemm(quantized_rows(x.to(device)), b.to(device), out_dtype=torch.float32)
        exact = rounded_rows(x) @ rounded_weights(b).T
        errors += row_errors(result.cpu(), exact).tolist()
    print(f"The worst of {len(errors)} rows is {max(errors):.3%} off on {device}.")
    assert max(errors) < 0.005
