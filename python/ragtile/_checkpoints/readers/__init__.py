"""Reads quantized weights. Their tensors tell their formats, and a marker only what those cannot.

`parts` groups a file's tensors into weights, `assembly` or `int4` makes each a `Quantized`, and
`refusals` names what is left. `markers` finds the marker, `schemes`, `gptq` and `comfyui` interpret
it, and `contents` puts all of that together.
"""
