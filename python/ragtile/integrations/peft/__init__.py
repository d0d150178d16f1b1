"""PEFT's LoRA on ragtile's layers."""

from importlib import metadata

__all__ = ["register"]

_OLDEST = (0, 20)


def register() -> None:
    """Lets LoRA adapt ragtile's linear layers and experts, with the adapters kept unmerged.

    The transformers integration calls this if PEFT is installed. Other models' LoRA is unchanged.
    """
    version = metadata.version("peft")
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise ImportError(
            f"PEFT is version {version}; LoRA on ragtile's layers needs "
            f"{'.'.join(map(str, _OLDEST))} or later"
        )
    from ragtile.integrations.peft import _hooks

    _hooks.install()
