"""The expert layer, on one device or over several."""
