"""Reads quantized weights. Their tensors tell their formats, and a marker only what those cannot.

`parts` groups a file's tensors into weights, `assembly` makes each a `Quantized`, and `refusals`
names what is left. The modules that are named after writers interpret their markers.
"""
