"""Data: the built-in spec files, the model families and the targets."""
