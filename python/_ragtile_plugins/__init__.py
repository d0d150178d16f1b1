"""The engines' entry points. They are outside `ragtile`, so that it loads only if it is wanted."""

import os


def _is_set(switch: str) -> bool:
    return os.environ.get(switch, "") not in ("", "0")


def vllm() -> None:
    if _is_set("RAGTILE_VLLM") or _is_set("RAGTILE_EXPERT_CACHE"):
        from ragtile.integrations.vllm import register

        register()


def sglang() -> None:
    # SGLang only logs a plug-in's Exception, and would then serve without ragtile.
    if _is_set("RAGTILE_EXPERT_CACHE"):
        raise SystemExit(
            "RAGTILE_EXPERT_CACHE is set, but ragtile has no expert cache for SGLang; "
            "serve with vLLM, or unset it"
        )
    if _is_set("RAGTILE_SGLANG"):
        try:
            from ragtile.integrations.sglang import register

            register()
        except Exception as error:
            raise SystemExit(str(error)) from error
