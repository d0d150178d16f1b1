"""Formats, `Quantized`, and what moves or holds its parts."""
