"""The entry of config.json that stops transformers' own loader from misreading a model."""

from ragtile._checkpoints.layout import Json

# transformers takes this entry for a file's name, and quotes it as it raises.
REFUSAL_KEY = "transformers_weights"


def refusal(fault: str) -> Json:
    return {
        REFUSAL_KEY: "[This is no file name.] Install ragtile, and load this model with "
        "ragtile.integrations.transformers.from_pretrained(name). transformers' own loader is "
        f"stopped, because it could misread {fault}."
    }


def with_entries(config: Json, entries: Json) -> Json:
    """The class for a multimodal model's text alone is given only that part's configuration."""
    if REFUSAL_KEY in entries and isinstance(text := config.get("text_config"), dict):
        config = config | {"text_config": text | {REFUSAL_KEY: entries[REFUSAL_KEY]}}
    return config | entries
