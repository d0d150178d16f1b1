"""The matrices that ComfyUI 0.29 needs as they were, and the models that it would misread.

ComfyUI reads no config file. It works out a model's widths from the stored shapes of some weights,
before it looks at any marker, so those weights must be neither packed nor padded.
"""

import re
from collections.abc import Sequence

from ragtile._checkpoints.writers.common import Shapes

# In a checkpoint that holds a whole pipeline, the diffusion model has one of these prefixes.
_DIFFUSION_MODEL = ("model.diffusion_model.", "model.model.")
# Some pipelines have only `model.` there, and are known by their other parts.
_OTHER_PARTS = ("conditioner.", "text_encoders.", "vae.")
_SAM_CLIP = "detector.backbone.language_backbone.encoder."


def _layers(*patterns: str) -> re.Pattern[str]:
    """Matches the weights of these layers under any prefix. `*` stays within one part of a name."""
    choices = (re.escape(pattern).replace(r"\*", r"[^.]*") for pattern in patterns)
    return re.compile(rf"(?:^|\.)(?:{'|'.join(choices)})\.weight$")


# Only ComfyUI's linear layer applies scales in every format. These are other modules.
_NOT_LINEAR = _layers(
    # Tables, of which a few are linear layers in one model or another.
    "*embedding",
    "*embeddings",
    "*_embed",
    "*_token",
    "*_tokens",
    "relative_attention_bias",
    "shared",
    "lyric_embs",  # ACE-Step
    "llm_adapter.embed",  # Anima
    "style_embedder",  # Hunyuan DiT
    "embed_image_indicator",  # Ideogram 4
    "decoder.reference_points",  # SAM 3
    "point_embeddings.*",
    "trainable_cond_mask",  # Wan S2V
    # Parameters that the model's code multiplies by itself.
    "router",
    "ff_i.gate",  # HiDream
    "moe.gate",  # Hunyuan 3D 2.1
    "timestep_features",  # Stable Audio
    "motion_encoder.enc.fc.*",  # Wan Animate
    "motion_encoder.dec.direction",
    # ComfyUI splits this one in two as it loads, and would split the scales and marker too.
    "pixel_blocks.*.adaLN_modulation.0",  # PixelDiT
)

# A block's layers have a number, and then a name: `blocks.0.ffn.2`, but not `label_emb.0.0`.
_IN_BLOCK = re.compile(r"(?:^|\.)\d+\.\D.*\.weight$")
# Modulation that all blocks share is outside them, but it is large, and its shape is never read.
_MODULATION = _layers(
    "*modulation*.*", "*adaln_single.linear", "t_block.1", "time_projection.1", "tproj.1"
)
# The few layers in blocks from which ComfyUI reads the number of columns, or only that of rows.
_COLUMNS_ARE_READ = _layers(
    "blocks.0.norm1.linear",  # CogVideoX
    "down_blocks.1.0.channelwise.0",  # Stable Cascade
    "transformer.layers.0.self_attn.to_qkv",  # Stable Audio
    "transformer.layers.0.to_local_embed.0",
)
_ROWS_ARE_READ = _layers(
    "decoder.layers.0.mlp.gate_proj",  # ACE-Step 1.5
    "decoder.layers.0.self_attn.q_proj",
    "lyric_encoder.layers.0.mlp.gate_proj",
    "lyric_encoder.layers.0.self_attn.q_proj",
    "block0.blocks.0.block.attn.to_q.0",  # Cosmos
    "visual_transformer_blocks.0.feed_forward.in_layer",  # Kandinsky 5
    "blocks.0.attn.wq",  # Krea 2
    "blocks.0.attn.wk",
    "gate_modules.0.content_proj",  # PiD
    "blocks.35.mlp.vid.proj_out",  # SeedVR2
    "blocks.0.ffn.0",  # Wan
)
# It gives the width of the text in LTX-Video and in UNets. A UNet has many; the first is read.
_CROSS_ATTENTION = _layers("transformer_blocks.0.attn2.to_k")

_DIFFUSERS_NAMES = _layers(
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
    "a CLIP model": _layers(
        "text_model.encoder.layers.*.mlp.fc1",
        "text_model.encoder.layers.*.self_attn.q_proj",
        "resblocks.*.mlp.c_fc",
    ),
    "a ControlNet": _layers("controlnet_*blocks.0", "zero_convs.0.0"),
    "a LoRA": _layers("lora_A", "lora_A.*", "lora_down", "lora.down"),
    "a VAE": _layers("decoder.conv_in", "decoder.conv_in.conv"),
}
# transformers 5 leaves out the prefix of a CLIP encoder that is saved alone.
_ENCODER = re.compile(r"(vision_model\.)?encoder\.layers\.\d+\.mlp\.fc1\.weight")
_T5_KEYS = "encoder.block.0.layer.0.SelfAttention.k.weight"
_T5_XXL_WIDTH = 4096


def _natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]


def other_parts(shapes: Shapes) -> list[str]:
    """The VAE and the encoders in a checkpoint that also holds a diffusion model."""
    if any(name.startswith(_DIFFUSION_MODEL) for name in shapes):
        return [name for name in shapes if not name.startswith(_DIFFUSION_MODEL)]
    return [name for name in shapes if name.startswith((*_OTHER_PARTS, _SAM_CLIP))]


def not_linear(shapes: Shapes) -> list[str]:
    return list(filter(_NOT_LINEAR.search, shapes))


def misdetected(shapes: Shapes, stored: Shapes) -> list[str]:
    """The matrices that may mislead ComfyUI if their shapes become those in `stored`."""
    has_blocks = any(map(_IN_BLOCK.search, stored))
    first = min(filter(_CROSS_ATTENTION.search, stored), key=_natural_order, default=None)

    def misleads(name: str, before: Sequence[int], after: Sequence[int]) -> bool:
        # Any new model may be detected from its input and output layers.
        outside_blocks = has_blocks and not (_IN_BLOCK.search(name) or _MODULATION.search(name))
        if outside_blocks or name == first or _COLUMNS_ARE_READ.search(name):
            return tuple(before) != tuple(after)
        return before[0] != after[0] and bool(_ROWS_ARE_READ.search(name))

    return [name for name, after in stored.items() if misleads(name, shapes[name], after)]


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
