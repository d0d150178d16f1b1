"""The multi-token prediction layers for `generate(use_mtp=True)`."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import ContextManagers

from ragtile import Quantized, dequantize
from ragtile.integrations._wrapping import Method
from ragtile.integrations.transformers._quantizer import storage_of


def load_draft(
    original: Method, kind: Any, main_model: Any, device_map: Any = None, **kwargs: Any
) -> Any:
    """transformers would read the model's folder again, and take the codes for values."""
    if (storage := storage_of(main_model)) is None:
        return original(kind, main_model, device_map, **kwargs)
    config, dtype = main_model.config.get_text_config(), main_model.dtype
    first, count = config.num_hidden_layers, config.num_mtp_layers
    with ContextManagers(kind.get_init_context(dtype, False, False, None)):
        draft = kind(main_model, count)

    device = (device_map or {}).get("", "cpu")
    shared = getattr(main_model, "_keys_shared_with_mtp", [])
    pattern = "|".join([*main_model._keys_to_ignore_on_load_unexpected, *shared])
    state = {
        name: dequantize(weight.to(device), dtype) if isinstance(weight, Quantized) else weight
        for name, weight in storage.find(main_model.state_dict(), pattern).items()
    }
    conversions = [
        *(WeightRenaming(f"layers.{first + n}.", f"layers.{n}.mtp_block.") for n in range(count)),
        *get_model_conversion_mapping(draft, add_legacy=False),
        *get_model_conversion_mapping(main_model),
    ]
    loading = LoadStateDictConfig(weight_mapping=conversions, device_map=device_map, dtype=dtype)
    outcome, _ = convert_and_load_state_dict_in_model(draft, state, loading)
    draft._adjust_missing_and_unexpected_keys(outcome)
    if lacking := outcome.missing_keys | {name for name, *_ in outcome.mismatched_keys}:
        raise ValueError(f"the checkpoint has nothing that fits the draft's {min(lacking)}")
    draft.tie_with_main_model(main_model)
    return draft
