"""Whether the FP8 modules that transformers swaps in on a GPU compute what the model's own do."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from ragtile.checkpoints import Architecture
from ragtile.integrations._layers.experts import activate

# Models that use these layers' weights as they stand, or cast activations to their type.
_WEIGHTS_USED_BY = {
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba"), ("dt_proj", "x_proj", "out_proj")),
    **dict.fromkeys(("t5", "mt5", "umt5", "longt5", "switch_transformers"), ("wo",)),
    **dict.fromkeys(("kosmos2_5", "pix2struct", "pop2piano", "udop"), ("wo",)),
    **dict.fromkeys(("nllb_moe", "seamless_m4t", "seamless_m4t_v2"), ("fc2",)),
    **dict.fromkeys(("wav2vec2", "wav2vec2_conformer", "unispeech"), ("project_q",)),
    "blip_2": ("itm_head", "text_projection", "vision_projection"),
    "deberta": ("in_proj",),
    "ergo": ("o_proj",),
    "gemma4": ("input_proj",),
    "gemma4_unified": ("patch_dense",),
    "granite_speech5": ("input_linear",),
    "inkling2_loop": ("down_proj",),
    "mobilebert": ("dense",),
    "reformer": ("query_key", "value"),
    "wavlm": ("q_proj", "k_proj", "v_proj", "out_proj"),
}


def _is_used_directly(model: Architecture, weight: str) -> bool:
    parent, _, layer = weight.removesuffix(".weight").rpartition(".")
    family = type(model.modules[parent]).__module__.rpartition(".modeling_")[2]
    return layer in _WEIGHTS_USED_BY.get(family, ())


def _gating(experts: Any) -> Any:
    """On values that pass any limit."""
    values = torch.linspace(-40, 40, 1024, device="cpu").view(2, -1).mT.reshape(16, -1)
    return activate(experts, values)


def _computes_the_same(experts: nn.Module, config: Any) -> bool:
    holder: Any = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts})})
    holder.config = config
    try:
        replace_with_fp8_linear(holder, None, FineGrainedFP8Config(), pre_quantized=True)
        theirs = holder.mlp.experts
        has_same_gating = torch.allclose(_gating(theirs), _gating(experts), atol=1e-4)
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError):
        return False  # It lacks biases, and reads its sizes from the configuration by name.
    shapes = {name: part.shape for name, part in theirs.state_dict().items()}
    has_same_parts = all(shapes.get(n) == part.shape for n, part in experts.state_dict().items())
    return has_same_gating and has_same_parts and theirs.num_experts == experts.num_experts


def can_replace(model: Architecture, quantized: Iterable[str]) -> bool:
    """`quantized` are the stored names of those weights."""
    layers = set()
    for name in quantized:
        recipe = model.recipe_of[name]
        target = recipe.targets[0]
        if model.is_stack(target):
            layers.add(target.rpartition(".")[0])
        # It would rearrange a linear layer's scales as it does the rows.
        elif not recipe.only_renames or _is_used_directly(model, target):
            return False
    return all(
        layer.endswith(".experts") and _computes_the_same(model.modules[layer], model.model.config)
        for layer in layers
    )
