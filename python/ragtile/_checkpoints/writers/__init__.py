"""The conventions that the converter writes. `readers` describes them."""
