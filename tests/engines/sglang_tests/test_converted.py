"""SGLang's own loader on what the converter writes."""

from unittest import mock

import pytest
from converted_models import Loaded, assert_same, convert, has_refusal, weights_of
from model_runner import run
from sglang.srt.model_loader.loader import DefaultModelLoader


def _load_and_stop(model, weights, *_):
    model.load_weights(weights)
    raise Loaded({name: part.float().numpy() for name, part in weights_of(model).items()})


def loaded(checkpoint):
    stop = staticmethod(_load_and_stop)
    with (
        mock.patch.object(DefaultModelLoader, "load_weights_and_postprocess", stop),
        pytest.raises(Loaded) as stopped,
    ):
        run(checkpoint)
    return stopped.value.args[0]


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_sglang_loads_every_weight(tmp_path, monkeypatch, kind):
    """On a CPU it builds no layer in the other formats."""
    converted, twin = convert(kind, "fp8_128x128", tmp_path)
    assert has_refusal(converted) == (kind == "granitemoe")
    expected = loaded(twin)
    for plug_in in "01":
        monkeypatch.setenv("RAGTILE_SGLANG", plug_in)
        assert_same(loaded(converted), expected)


@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp8"])
def test_sglang_refuses_what_the_report_says(tmp_path, format):
    with pytest.raises(NotImplementedError, match="No compressed-tensors compatible scheme"):
        run(convert("llama", format, tmp_path)[0])
