"""The sizes of each kind of problem, its random inputs, and its reference result."""
