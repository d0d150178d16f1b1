"""Reading and writing quantized models as safetensors."""
