"""How each family of checkpoints names, lays out and marks its quantized weights."""
