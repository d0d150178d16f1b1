"""Any architecture of transformers, shrunk from its default configuration."""

import inspect
import math

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = ("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
# A model type with several tasks takes the first.
CLASSES = {
    kind: name
    for task in reversed(TASKS)
    for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
}
LAYERS, VOCABULARY, MOST_PARAMETERS = 2, 96, 25_000_000
_NAMES_OF = {
    128: """hidden_size d_model n_embd dim embed_dim emb_dim hidden_dim embedding_size
        text_embed_dim word_embed_proj_dim out_hidden_size output_dim projection_dim
        text_hidden_size lru_width moe_intermediate_size expert_intermediate_size
        expert_ffn_hidden_size attention_hidden_size shared_expert_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank
        o_lora_rank encoder_hidden_size cross_attention_hidden_size vision_output_dim
        projector_input_dim projector_output_dim mm_hidden_size pooler_hidden_size
        projector_hidden_size hidden_size_per_layer_input input_embedding_size output_embedding_size
        true_hidden_size intra_bottleneck_size""",
    256: """intermediate_size ffn_dim d_ff n_inner dff d_inner encoder_ffn_dim decoder_ffn_dim
        mlp_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm
        feed_forward_size intermediate_dim block_ff_dim mlp_hidden_size""",
    2: """num_experts_per_token num_attention_heads num_key_value_heads n_head n_heads num_heads
        attention_heads kv_n_heads encoder_attention_heads decoder_attention_heads num_kv_heads
        num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads linear_num_value_heads
        index_n_heads o_groups num_encoder_attention_heads num_decoder_attention_heads
        num_global_key_value_heads encoder_num_attention_heads decoder_num_attention_heads
        linear_num_heads num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
        depth num_decoder_layers num_encoder_layers num_global_layers""",
    64: """head_dim d_kv d_head kv_channels v_head_dim attention_head_dim qk_head_dim index_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim global_head_dim""",
    32: "qk_rope_head_dim qk_nope_head_dim rotary_dim chunk_size mamba_chunk_size",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads zero_expert_num""",
    1: """n_shared_experts num_expert_group n_group topk_group first_k_dense_replace n_groups
        mamba_n_groups""",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size
        tgt_vocab_size unpadded_vocab_size""",
}
SIZES = {name: size for size, names in _NAMES_OF.items() for name in names.split()}
# These default to None, and a model cannot be built so.
_REQUIRED = [
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "pad_token_id",
    "vocab_size",
    "head_dim",
    "num_key_value_heads",
]
# What else a model needs, to be valid at this size.
_CHANGES = {
    "chameleon": {"vocabulary_map": {"<image>": 90}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": {"mrope_section": [12, 12, 8]}}},
    "glm5_next": {"text_config": {"qk_rope_head_dim": 0}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "reformer": {"axial_pos_embds_dim": [64, 64]},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
# These models cannot run on text alone.
_OTHER_INPUTS = {
    "blip": ("pixel_values", (2, 3, 384, 384)),
    "canary": ("input_features", (2, 64, 128)),
    "cohere_asr": ("input_features", (2, 64, 128)),
    "speech_to_text": ("input_features", (2, 64, 80)),
    "speecht5": ("input_values", (2, 4000)),
    "whisper": ("input_features", (2, 80, 3000)),
}


def _shrunk(settings, has_mrope):
    layers = settings.get("num_hidden_layers")
    result = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            value = {LAYERS - 1: _shrunk(next(iter(value.values())), has_mrope)}
        elif isinstance(value, dict):
            value = _shrunk(value, has_mrope)
        elif type(value) is int or (value is None and name in _REQUIRED):
            is_token = str(name).endswith(("token_id", "token_index"))
            if is_token and (value is None or value >= VOCABULARY):
                value = VOCABULARY - 1 - len(name) % 16
            value = SIZES.get(name, value)
        elif isinstance(value, list) and len(value) == layers and value:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            value = [SIZES.get(name, kind) for kind in (kinds * LAYERS)[:LAYERS]]
        result[name] = value
    if "qk_rope_head_dim" in settings and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        result["head_dim"] = result["qk_rope_head_dim"]
    if has_mrope and "rope_theta" in settings:
        share = settings.get("partial_rotary_factor", 1)
        result["mrope_section"] = [int(size * share) for size in (8, 12, 12)]
    return result


def _merged(settings, changes):
    return settings | {
        name: _merged(settings.get(name) or {}, value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }


def tiny_model(kind, **changes):
    """In FP32, with values that BF16 holds. No parameter is all zeros."""
    config_class = transformers.CONFIG_MAPPING[kind]
    model_class = getattr(transformers, CLASSES[kind])
    has_mrope = "mrope_section" in inspect.getsource(inspect.getmodule(model_class))
    settings = _merged(_shrunk(config_class().to_dict(), has_mrope), _CHANGES.get(kind, {}))
    config = config_class.from_dict(_merged(settings, changes))
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"{kind} still has {count} parameters")
    model = model_class(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            values = parameter if parameter.any() else torch.randn_like(parameter) * 0.02
            parameter.copy_(values.bfloat16())
    return model


def inputs_for(model):
    tokens = torch.arange(3, 35, device=model.device).view(2, 16)
    accepted = inspect.signature(model.forward).parameters
    inputs = {"use_cache": False} if "use_cache" in accepted else {}
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens
    if "input_ids" in accepted or model.config.model_type not in _OTHER_INPUTS:
        inputs["input_ids"] = tokens
    if model.config.model_type in _OTHER_INPUTS:
        name, shape = _OTHER_INPUTS[model.config.model_type]
        waves = torch.arange(math.prod(shape), device=model.device).sin()
        inputs[name] = waves.view(shape).to(model.dtype)
    return inputs


@torch.no_grad()
def logits(model):
    return model(**inputs_for(model)).logits.double().flatten(0, -2).cpu()


def typical_error(actual, expected):
    """The median over tokens, because rounding sends a few tokens to other experts."""
    finite = expected.abs() < 1e30  # Some models mask a part of their vocabulary.
    errors = (actual - expected).where(finite, 0).norm(dim=-1)
    return (errors / expected.where(finite, 0).norm(dim=-1)).nan_to_num(torch.inf).median().item()
