"""Experts that are spread over ranks."""
