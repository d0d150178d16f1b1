"""Every PyTorch operator. Only this package passes tensors to the compiled module."""
