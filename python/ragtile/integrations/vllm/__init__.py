"""The vLLM plug-in. vLLM calls `register` in each of its processes, through an entry point."""

import os

from ragtile.integrations._engines import EXPERT_CACHE, expert_cache_bytes, is_on, needing_hooks

_SWITCH = "RAGTILE_VLLM"


def register() -> None:
    """With `RAGTILE_VLLM=1` or an expert cache, makes vLLM offer each expert layer to ragtile."""
    is_switched_on, has_cache = is_on(_SWITCH), expert_cache_bytes() is not None
    if has_cache and os.environ.get(_SWITCH) == "0":
        raise ValueError(f"{EXPERT_CACHE} needs the plug-in, which {_SWITCH}=0 turns off")
    if not (is_switched_on or has_cache):
        return
    with needing_hooks(EXPERT_CACHE if has_cache else _SWITCH, "vLLM", tested="0.26 or 0.36"):
        from ragtile.integrations.vllm._hook import install

        install()
        if has_cache:
            from ragtile.integrations.vllm._cache import install_cache

            install_cache()
