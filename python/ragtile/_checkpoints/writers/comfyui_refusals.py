"""Refuses the models that ComfyUI 0.29 would misread once they are quantized."""

import re

from ragtile._checkpoints.writers.comfyui_layers import layer_pattern, other_parts
from ragtile._checkpoints.writers.common import Shapes

_DIFFUSERS_NAMES = layer_pattern(
    "single_transformer_blocks.*.attn.to_q*",  # Flux 1 and 2, AuraFlow, Hunyuan Video
    "transformer_blocks.*.norm1_context.linear",
    "transformer_blocks.*.ff_context.net.2",
    "pos_embed.proj",  # Stable Diffusion 3, PixArt
    "noise_refiner.*.attention.norm_k",  # Z-Image
    "down_blocks.*.resnets.*.time_emb_proj",  # UNets
    "down_blocks.*.attentions.*.transformer_blocks.*.attn1.to_q",
    "blocks.*.ffn.net.0.proj",  # Wan
)
# ComfyUI's loaders for these look for no marker.
_NEVER_QUANTIZED = {
    "a CLIP model": layer_pattern(
        "text_model.encoder.layers.*.mlp.fc1",
        "text_model.encoder.layers.*.self_attn.q_proj",
        "resblocks.*.mlp.c_fc",
    ),
    "a ControlNet": layer_pattern("controlnet_*blocks.0", "zero_convs.0.0"),
    "a LoRA": layer_pattern("lora_A", "lora_A.*", "lora_down", "lora.down"),
    "a VAE": layer_pattern("decoder.conv_in", "decoder.conv_in.conv"),
}
# transformers 5 leaves out the prefix of a CLIP encoder that is saved alone.
_ENCODER = re.compile(r"(vision_model\.)?encoder\.layers\.\d+\.mlp\.fc1\.weight")
_T5_KEYS = "encoder.block.0.layer.0.SelfAttention.k.weight"
_T5_XXL_WIDTH = 4096


def _kind_never_quantized(shapes: Shapes) -> str | None:
    for kind, pattern in _NEVER_QUANTIZED.items():
        if any(map(pattern.search, shapes)):
            return kind
    # An image encoder that is part of a language model is loaded with it, scales included.
    if any(map(_ENCODER.fullmatch, shapes)) and not any("model.layers." in name for name in shapes):
        return "a CLIP model or an image encoder"
    if _T5_KEYS in shapes and shapes[_T5_KEYS][0] < _T5_XXL_WIDTH:
        return "a T5 model smaller than XXL"
    return None


def check(shapes: Shapes) -> None:
    """Raises if ComfyUI is known to misread, or not to detect, a model with these tensors."""
    kept = set(other_parts(shapes))
    shapes = {name: shape for name, shape in shapes.items() if name not in kept}
    if kind := _kind_never_quantized(shapes):
        raise ValueError(
            f"this looks like {kind}, for which ComfyUI applies no scales, so it would fail or "
            "compute with wrong weights; use the original file"
        )
    if any(map(_DIFFUSERS_NAMES.search, shapes)):
        raise ValueError(
            "this model has diffusers' tensor names, which ComfyUI either does not detect, or "
            "renames without their scales; convert the single file that is published for ComfyUI"
        )
