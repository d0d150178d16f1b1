"""Quantizes a module's weight once for each optimizer step, whole or sharded."""
