"""Modules pickled by release 0.1 name these classes by this path."""

from ragtile._moe.shard import QuantizedBuffers, Shard

__all__ = ["QuantizedBuffers", "Shard"]
