"""The files that follow ComfyUI's convention, but that ComfyUI 0.29 does not read correctly."""

from ragtile._checkpoints.writers.comfyui_layers import layer_pattern, other_parts
from ragtile._checkpoints.writers.common import Shapes

_DIFFUSERS_NAMES = layer_pattern(
    "single_transformer_blocks.0.attn.to_q",  # Flux, AuraFlow, Hunyuan Video
    "pos_embed.proj",  # Stable Diffusion 3, PixArt
    "noise_refiner.0.attention.norm_k",  # Z-Image
    "down_blocks.0.resnets.0.time_emb_proj",  # UNets
    "blocks.0.ffn.net.0.proj",  # Wan
)
# ComfyUI's loaders for these look for no marker.
_NEVER_QUANTIZED = {
    "a CLIP model": layer_pattern("text_model.encoder.layers.0.mlp.fc1", "resblocks.0.mlp.c_fc"),
    "a ControlNet": layer_pattern("controlnet_*blocks.0", "zero_convs.0.0"),
    "a LoRA": layer_pattern("lora_A", "lora_down", "lora.down"),
    "a VAE": layer_pattern("decoder.conv_in", "decoder.conv_in.conv"),
}
_IMAGE_ENCODER = "vision_model.encoder.layers.0.mlp.fc1.weight"
_T5_KEYS = "encoder.block.0.layer.0.SelfAttention.k.weight"
_T5_XXL_WIDTH = 4096


def _kind_never_quantized(shapes: Shapes) -> str | None:
    for kind, pattern in _NEVER_QUANTIZED.items():
        if any(map(pattern.search, shapes)):
            return kind
    # An image encoder that is part of a language model is loaded with it, scales included.
    if _IMAGE_ENCODER in shapes and not any("model.layers." in name for name in shapes):
        return "an image encoder"
    if _T5_KEYS in shapes and shapes[_T5_KEYS][0] < _T5_XXL_WIDTH:
        return "a T5 model smaller than XXL"
    return None


def warnings(shapes: Shapes, format: str) -> list[str]:
    """What ComfyUI is known to misread, or not to detect, in a model with these tensors."""
    kept = set(other_parts(shapes))
    shapes = {name: shape for name, shape in shapes.items() if name not in kept}
    sentences = []
    if kind := _kind_never_quantized(shapes):
        sentences.append(
            f"This looks like {kind}, for which ComfyUI applies no scales. It will fail, or "
            "compute with wrong weights. Use the original file."
        )
    elif any(map(_DIFFUSERS_NAMES.search, shapes)):
        sentences.append(
            "This model has diffusers' tensor names. ComfyUI either does not detect those, or "
            "renames them and drops the scales. Convert the single file that is published for "
            "ComfyUI instead."
        )
    return sentences
