"""The vLLM plug-in. vLLM calls `register` in each of its processes, through an entry point."""

from ragtile.integrations._engines import is_on, missing_hooks

_SWITCH = "RAGTILE_VLLM"


def register() -> None:
    """With `RAGTILE_VLLM=1`, makes vLLM offer each expert layer to ragtile."""
    if not is_on(_SWITCH):
        return
    import vllm

    try:
        from ragtile.integrations.vllm._hook import install

        install()
    except (ImportError, AttributeError) as error:
        message = missing_hooks(_SWITCH, "vLLM", vllm.__version__, "0.26 or 0.36", error)
        raise RuntimeError(message) from error
