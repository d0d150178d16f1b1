"""Modules pickled by release 0.1 name this class by this path."""

from ragtile._moe.gating import Gating

__all__ = ["Gating"]
