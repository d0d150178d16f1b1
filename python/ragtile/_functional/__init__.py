"""The public functions, their checks and their gradients."""
