"""torchtitan's real trainer, on gloo ranks."""

import os
import sys

import on_cpu
import pytest
import ranks
from manual import recipe
from ranks import on_ranks, weight_quantizations
from tiny_recipes import EXPERTS, LAYERS, STEPS
from torchtitan.config import ConfigLoader

ranks.PRELOADED[-1:] = ["torchtitan_recipes.tests.models.qwen3"]

FP8 = recipe("training.md", "--override").split()
# Of each weight: at the start, after each step, and after the checkpoint that is saved halfway.
QUANTIZATIONS = STEPS + 2


def train(assets, folder, config, *flags):
    """Each step's loss, and the shapes that were quantized."""
    on_cpu.install()
    sys.path.append(str(folder))
    os.environ["TITAN_ASSETS"] = str(assets)
    line = ["--module", "tiny_recipes", "--config", config, "--output-dir", str(folder), *flags]
    losses = []
    with weight_quantizations() as shapes:
        trainer = ConfigLoader().load(line).build()
        trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.append(float(loss))
        trainer.train()
        trainer.close()
    return losses, shapes


@pytest.mark.parametrize(
    ("config", "count"), [("fsdp", 1), ("fsdp", 2), ("expert_parallel", 2), ("expert_parallel", 4)]
)
def test_it_tracks_bf16_and_quantizes_once_for_each_step(config, count, assets, tmp_path):
    expected, unquantized = on_ranks(count, train, assets, tmp_path / "bf16", config)[0]
    losses, shapes = on_ranks(count, train, assets, tmp_path / "fp8", config, *FP8)[0]
    print(f"{config} on {count}: {expected[-1]:.4f} in BF16 and {losses[-1]:.4f} in FP8")
    assert expected[-1] < 0.7 * expected[0]
    assert losses == pytest.approx(expected, rel=0.01)
    assert unquantized == []
    assert [shape[0] for shape in shapes] == [EXPERTS // count] * 2 * LAYERS * QUANTIZATIONS


def test_it_resumes_with_or_without_the_override(assets, tmp_path):
    run = train, assets, tmp_path, "expert_parallel"
    expected = on_ranks(2, *run, *FP8)[0][0][STEPS // 2 :]
    resume = "--resume-step", str(STEPS // 2)
    assert on_ranks(2, *run, *FP8, *resume)[0][0] == expected
    assert on_ranks(2, *run, *resume)[0][0] == pytest.approx(expected, rel=0.01)


def test_chosen_layers_stay_in_bf16(assets, tmp_path):
    (tmp_path / "mine.py").write_text(recipe("training.md", "fqns"))
    flags = "--override", "mine.all_but_the_first_layer"
    _, shapes = on_ranks(2, train, assets, tmp_path, "fsdp", *flags)[0]
    assert len(shapes) == 2 * (LAYERS - 1) * QUANTIZATIONS
