"""What a quantized model has in its config.json: a marker and, if need be, a refusal."""

from ragtile._checkpoints.files.layout import Json

KEY = "quantization_config"
# transformers takes this entry for a file's name, and quotes it as it raises.
REFUSAL_KEY = "transformers_weights"
# It is a part of the marker, which the class for a multimodal model's text alone inherits.
SIGNATURE = {"quantized_by": "ragtile"}
# Early versions of compressed-tensors wrote the last.
_ALL_KEYS = (KEY, REFUSAL_KEY, "compression_config")
# Release 0.2 did not sign. These are its methods, with their markers' other keys. The last of those
# lists the kept layers.
_UNSIGNED = {
    "compressed-tensors": ("format", "quantization_status", "config_groups", "ignore"),
    "fp8": ("fmt", "activation_scheme", "weight_block_size", "modules_to_not_convert"),
    "mxfp4": ("modules_to_not_convert",),
}


def is_ours(marker: Json) -> bool:
    """Whether ragtile wrote this `quantization_config`."""
    if marker.items() >= SIGNATURE.items():
        return True
    keys = _UNSIGNED.get(str(marker.get("quant_method")))
    if keys is None or marker.keys() != {"quant_method", *keys}:
        return False
    if marker.get("activation_scheme", "dynamic") != "dynamic":
        return False
    kept = marker[keys[-1]] or []
    # Release 0.2 listed each kept matrix in order, even the embedding, and nothing else.
    has_others = any("*" in name or name.endswith("norm") for name in kept)
    return kept == sorted(kept) and any("embed" in name for name in kept) and not has_others


def refusal(fault: str) -> Json:
    return {
        REFUSAL_KEY: "[This is no file name.] Install ragtile, and load this model with "
        "ragtile.integrations.transformers.from_pretrained(name). transformers' own loader is "
        f"stopped, because it could misread {fault}."
    }


def with_entries(config: Json, entries: Json) -> Json:
    """A config.json with these entries in place of all that it said about its quantization."""
    result = {key: value for key, value in config.items() if key not in _ALL_KEYS}
    for key, part in result.items():
        if key.endswith("_config") and isinstance(part, dict):
            # The class for a multimodal model's text alone is given only that part.
            is_refused = key == "text_config" and REFUSAL_KEY in entries
            result[key] = with_entries(
                part, {REFUSAL_KEY: entries[REFUSAL_KEY]} if is_refused else {}
            )
    return result | entries
