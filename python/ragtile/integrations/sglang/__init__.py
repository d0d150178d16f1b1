"""The SGLang plug-in. SGLang calls `register` in each of its processes, through an entry point."""

from ragtile.integrations._engines import is_on, needing_hooks

_SWITCH = "RAGTILE_SGLANG"


def register() -> None:
    """With `RAGTILE_SGLANG=1`, makes SGLang offer each expert layer to ragtile."""
    if is_on(_SWITCH):
        with needing_hooks(_SWITCH, "SGLang", tested="1.0"):
            from ragtile.integrations.sglang._hooks import install

            install()
