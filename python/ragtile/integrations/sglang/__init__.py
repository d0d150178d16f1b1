"""The SGLang plug-in. SGLang calls `register` in each of its processes, through an entry point."""

from ragtile.integrations._engines import is_on, missing_hooks

_SWITCH = "RAGTILE_SGLANG"


def register() -> None:
    """With `RAGTILE_SGLANG=1`, makes SGLang offer each expert layer to ragtile."""
    if not is_on(_SWITCH):
        return
    import sglang

    try:
        from ragtile.integrations.sglang._hooks import install

        install()
    except (ImportError, AttributeError) as error:
        message = missing_hooks(_SWITCH, "SGLang", sglang.__version__, "1.0", error)
        raise RuntimeError(message) from error
