"""Quantizes a weight once for each optimizer step, also under FSDP2."""
