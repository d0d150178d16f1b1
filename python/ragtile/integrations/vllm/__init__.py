"""The vLLM plug-in. vLLM calls `register` in each of its processes, through an entry point."""

from ragtile.integrations._engines import is_on, needing_hooks

_SWITCH = "RAGTILE_VLLM"


def register() -> None:
    """With `RAGTILE_VLLM=1`, makes vLLM offer each expert layer to ragtile."""
    if is_on(_SWITCH):
        with needing_hooks(_SWITCH, "vLLM", tested="0.26 or 0.36"):
            from ragtile.integrations.vllm._hook import install

            install()
