"""Extends the methods of transformers that assume plain layers. Other models are unchanged."""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import MtpModel

from ragtile.integrations._layers.quantized import (
    QuantizedLinear,
    uncounted_weights,
    without_cached_state,
)
from ragtile.integrations._wrapping import Method, wrap
from ragtile.integrations.transformers._caching import check_move
from ragtile.integrations.transformers._draft import load_draft
from ragtile.integrations.transformers._loading import load_if_ours
from ragtile.integrations.transformers._save import load_state_dict, save_pretrained, write_config


def _num_parameters(
    original: Method, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count: int = original(model, only_trainable, exclude_embeddings)
    return count if only_trainable else count + uncounted_weights(model)


def _resize_head(
    original: Method,
    model: Any,
    old_lm_head: Any,
    new_num_tokens: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """New rows are there to be trained, so the head becomes a plain one."""
    head = old_lm_head
    if isinstance(head, QuantizedLinear) and new_num_tokens not in (None, head.out_features):
        head = head.dequantized(head.weight.dtype)
    return original(model, head, new_num_tokens, *args, **kwargs)


def install() -> None:
    wrap(PreTrainedModel, "from_pretrained", load_if_ours)
    wrap(PreTrainedModel, "save_pretrained", save_pretrained)
    wrap(PreTrainedModel, "load_state_dict", load_state_dict)
    wrap(PreTrainedModel, "load_adapter", without_cached_state)
    wrap(PreTrainedModel, "_apply", check_move)
    wrap(PreTrainedModel, "num_parameters", _num_parameters)
    wrap(PreTrainedModel, "_get_resized_lm_head", _resize_head)
    wrap(PreTrainedConfig, "to_json_file", write_config)
    wrap(MtpModel, "from_pretrained", load_draft)
