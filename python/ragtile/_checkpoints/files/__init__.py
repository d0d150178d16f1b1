"""Finds, reads and writes a model's files, whatever their tensors mean."""
