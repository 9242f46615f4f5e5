"""Whole models in PyTorch: loading them, tracing them, and running them as the reference."""
